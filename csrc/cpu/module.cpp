// qfast._native.
#include <nanobind/stl/pair.h>

#include <stdexcept>

#include "call/arguments.h"
#include "cpu/arithmetic.h"
#include "cpu/bits.h"
#include "cpu/buckets.h"
#include "cpu/job.h"
#include "cpu/matmul.h"
#include "cpu/packing.h"
#include "cpu/rotation.h"
#include "cpu/system.h"
#include "cpu/vdpbf16ps.h"

namespace nb = nanobind;

namespace qfast {
namespace {

const Kernels& usable_kernels(const std::string& name) {
  for (const Build& build : builds()) {
    if (build.usable && name == build.kernels->name) return *build.kernels;
  }
  throw std::invalid_argument("this machine cannot run the build '" + name + "'");
}

// The operands of a call that has no given noise, and keeps no scales.
Operands seeded(uintptr_t src, uintptr_t dst, uint64_t key, uint64_t offset, uintptr_t scale,
                uintptr_t zero_point, int64_t blocks, bool fresh) {
  const Noise noise{nullptr, 0, false, key, offset};
  const Scales scales{pointer(scale), pointer(scale), pointer(zero_point)};
  return {pointer(src), pointer(dst), noise, scales, blocks, nullptr, fresh};
}

// A kernel with its dimensions already sorted and merged. Python keeps one for each shape that it
// meets, since passing the dimensions again would cost more than rounding a small tensor does.
struct Walk {
  void run(uintptr_t src, uintptr_t dst, uint64_t key, uint64_t offset, uintptr_t scale,
           uintptr_t zero_point, bool fresh) const {
    qfast::run(kernels, plan, layout,
               seeded(src, dst, key, offset, scale, zero_point, blocks, fresh));
  }

  const Kernels& kernels;
  const Program& plan;
  Layout layout;
  int64_t blocks;
};

// A plan, bound to one build.
class Kernel {
 public:
  Kernel(const std::string& build, const nb::bytes& plan)
      : kernels_(usable_kernels(build)), plan_(plan.c_str(), plan.size()) {
    add_buckets(plan_);
  }

  // Any scale and zero point serve every element.
  void contiguous(int64_t count, uintptr_t src, uintptr_t dst, uint64_t key, uint64_t offset,
                  uintptr_t scale, uintptr_t zero_point, bool fresh) const {
    const Layout layout(count, {plan_.input_bytes(), plan_.output_bytes(), 1, 0});
    run(kernels_, plan_, layout, seeded(src, dst, key, offset, scale, zero_point, 0, fresh));
  }

  bool strided(const Arguments& arguments, bool fresh) const {
    return run(kernels_, plan_, layout_of(arguments), operands_of(arguments, fresh));
  }

  bool pack_blocks(int64_t count, int64_t length, uintptr_t src, uintptr_t scale_codes,
                   uintptr_t data, uintptr_t scales, uintptr_t tensor_scale) const {
    return qfast::pack_blocks(
        kernels_, plan_,
        {count, length, pointer(src), pointer<uint8_t>(scale_codes), pointer<uint8_t>(data),
         pointer<uint8_t>(scales), pointer(tensor_scale)});
  }

  bool compute(const ComputationArguments& arguments, const Kernel* narrow) const {
    const Computation computation = computation_of(arguments);
    const nb::gil_scoped_release released;
    return qfast::compute(kernels_, computation, plan_, narrow ? &narrow->plan_ : nullptr);
  }

  Walk walk(const Dims& dims, int64_t blocks) const {
    return {kernels_, plan_, layout_of(dims), blocks};
  }

 private:
  const Kernels& kernels_;
  Program plan_;
};

}  // namespace
}  // namespace qfast

NB_MODULE(_native, m) {
  using namespace qfast;
  // Kernels live in caches until the interpreter exits.
  nb::set_leak_warnings(false);

  m.def("builds", [] {
    std::vector<std::pair<std::string, bool>> all;
    for (const Build& build : builds()) all.emplace_back(build.kernels->name, build.usable);
    return all;
  });
  m.def("borrow_threads",
        [](uintptr_t address) { borrow_threads(reinterpret_cast<ParallelFor>(address)); });
  m.def(
      "words_at",
      [](const std::string& build, uint64_t key, uintptr_t indices, int64_t count,
         uintptr_t words) {
        words_at(usable_kernels(build), key, pointer<uint64_t>(indices), count,
                 pointer<uint32_t>(words));
      },
      without_gil());

  m.def(
      "pack_bits",
      [](uintptr_t codes, int bytes, int bits, int64_t count, uintptr_t stream) {
        pack_bits(pointer(codes), bytes, bits, count, pointer<uint8_t>(stream));
      },
      without_gil());
  m.def(
      "unpack_bits",
      [](uintptr_t stream, int bytes, int bits, int64_t count, uintptr_t codes) {
        unpack_bits(pointer<uint8_t>(stream), bytes, bits, count, pointer(codes));
      },
      without_gil());

  m.def(
      "rotate",
      [](uintptr_t src, uintptr_t dst, int64_t blocks, int size, int64_t step, uintptr_t matrix) {
        return rotate(pointer<float>(src), pointer<float>(dst), blocks, size, step,
                      pointer<float>(matrix));
      },
      without_gil());
  m.def("advise_huge_pages",
        [](uintptr_t data, int64_t bytes) { advise_huge_pages(pointer(data), bytes); });

  m.def("matmul", [](const std::string& build, const nb::bytes& plan,
                     const std::array<uintptr_t, 6>& addresses, const std::array<int64_t, 4>& sizes,
                     uint64_t key, int64_t start, int64_t count) {
    const Summing summing = read_summing(plan.c_str(), plan.size(), true);
    const Matrices matrices = matrices_of(addresses, sizes, key, plan.c_str() + sizeof summing);
    const nb::gil_scoped_release released;
    matmul(usable_kernels(build), summing, matrices, start, count);
  });
  m.def("panel_count", panel_count);

  m.def("has_vdpbf16ps", has_vdpbf16ps);
  m.def("vdpbf16ps", [](uintptr_t a, uintptr_t b, uintptr_t sums, int64_t count) {
    vdpbf16ps(pointer<uint32_t>(a), pointer<uint32_t>(b), pointer<uint32_t>(sums), count);
  });

  nb::class_<Walk>(m, "Walk").def("run", &Walk::run, without_gil());
  nb::class_<Kernel>(m, "Kernel")
      .def(nb::init<const std::string&, const nb::bytes&>())
      .def("contiguous", &Kernel::contiguous, without_gil())
      .def("strided", &Kernel::strided, without_gil())
      .def("pack_blocks", &Kernel::pack_blocks, without_gil())
      .def("compute", &Kernel::compute, nb::arg(), nb::arg().none())
      .def("walk", &Kernel::walk, nb::keep_alive<0, 1>());
}
