// qfast._cuda_native. Python has made the tensor's device current.
#include "call/arguments.h"
#include "cuda/job.h"

namespace nb = nanobind;

namespace {

cudaStream_t stream_at(uintptr_t handle) { return reinterpret_cast<cudaStream_t>(handle); }

}  // namespace

NB_MODULE(_cuda_native, m) {
  using namespace qfast;
  // Kernels live in caches until the interpreter exits.
  nb::set_leak_warnings(false);

  m.def("unusable_reason", gpu::unusable_reason, without_gil());
  m.def(
      "pack_bits",
      [](uintptr_t codes, int bytes, int bits, int64_t count, uintptr_t data, uintptr_t stream) {
        gpu::pack_bits(pointer(codes), bytes, bits, count, pointer<uint8_t>(data),
                       stream_at(stream));
      },
      without_gil());
  m.def(
      "unpack_bits",
      [](uintptr_t data, int bytes, int bits, int64_t count, uintptr_t codes, uintptr_t stream) {
        gpu::unpack_bits(pointer<uint8_t>(data), bytes, bits, count, pointer(codes),
                         stream_at(stream));
      },
      without_gil());

  m.def("matmul", [](const nb::bytes& plan, const std::array<uintptr_t, 6>& addresses,
                     const std::array<int64_t, 4>& sizes, uint64_t seed, uintptr_t key,
                     uintptr_t tables, uintptr_t stream) {
    const Summing summing = read_summing(plan.c_str(), plan.size(), false);
    const nb::gil_scoped_release released;
    gpu::matmul(summing, matrices_of(addresses, sizes, seed, pointer(tables)),
                pointer<uint64_t>(key), stream_at(stream));
  });

  // A type of its own, since nanobind knows bound types by name across modules.
  struct Kernel {
    explicit Kernel(const nb::bytes& data) : plan(data.c_str(), data.size()) {}
    const Program plan;
  };
  nb::class_<Kernel>(m, "Kernel")
      .def(nb::init<const nb::bytes&>())
      .def("table_bytes", [](const Kernel& kernel) { return kernel.plan.array_bytes(); })
      .def(
          "write_table",
          [](const Kernel& kernel, uintptr_t table, uintptr_t stream) {
            gpu::write_table(kernel.plan, pointer(table), stream_at(stream));
          },
          without_gil())
      .def("scratch_bytes",
           [](const Kernel& kernel, const Arguments& arguments) {
             return gpu::scratch_bytes(
                 {operands_of(arguments, false), {}, kernel.plan, layout_of(arguments), nullptr});
           })
      .def("compute",
           [](const Kernel& kernel, const ComputationArguments& arguments,
              const std::array<uintptr_t, 3>& buffers, uintptr_t stream) {
             const Computation computation = computation_of(arguments);
             const auto [key, table, accepted] = buffers;
             const nb::gil_scoped_release released;
             gpu::compute(
                 computation, kernel.plan,
                 {pointer<uint64_t>(key), pointer(table), nullptr, pointer<bool>(accepted)},
                 stream_at(stream));
           })
      .def(
          "launch",
          [](const Kernel& kernel, const Arguments& arguments,
             const std::array<uintptr_t, 4>& buffers, uintptr_t stream) {
            const auto [key, table, scratch, accepted] = buffers;
            gpu::run({operands_of(arguments, false),
                      {pointer<uint64_t>(key), pointer(table), pointer(scratch),
                       pointer<bool>(accepted)},
                      kernel.plan,
                      layout_of(arguments),
                      stream_at(stream)});
          },
          without_gil());
}
