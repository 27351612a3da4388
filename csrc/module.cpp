// qfast._native. It sees addresses and sizes, and no torch type. Python has checked them all.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "cpu/bits.h"
#include "cpu/job.h"
#include "cpu/system.h"

namespace nb = nanobind;

namespace qfast {
namespace {

template <class T>
T* pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

const Kernels& usable_kernels(const std::string& name) {
  for (const Build& build : builds()) {
    if (build.usable && name == build.kernels->name) return *build.kernels;
  }
  throw std::invalid_argument("this machine cannot run the build '" + name + "'");
}

// A plan, bound to one build.
class Kernel {
 public:
  Kernel(const std::string& build, const nb::bytes& plan)
      : kernels_(usable_kernels(build)), plan_(plan.c_str(), plan.size()) {}

  void contiguous(uintptr_t src, uintptr_t dst, int64_t count, uint64_t key, uint64_t offset,
                  bool fresh) const {
    const Layout layout(count, {plan_.input_bytes(), plan_.output_bytes(), 1, 0});
    const Noise noise{nullptr, 0, false, key, offset};
    run(kernels_, plan_, layout,
        {pointer<char>(src), pointer<char>(dst), noise, {}, 0, nullptr, fresh});
  }

  // qfast/_native.pyi describes the arguments.
  bool strided(const std::vector<std::array<int64_t, 6>>& dims, uintptr_t src, uintptr_t dst,
               const std::array<uint64_t, 5>& noise, const std::array<uintptr_t, 4>& scales,
               bool fresh) const {
    std::vector<Dim> all;
    for (const auto& d : dims) all.push_back({d[0], {d[1], d[2], d[3], d[4]}, d[5]});
    const auto [data, bytes, is_signed, key, offset] = noise;
    const auto [scale, zero_point, blocks, block_scales] = scales;
    return run(kernels_, plan_, Layout(std::move(all)),
               {pointer<char>(src),
                pointer<char>(dst),
                {pointer<char>(data), static_cast<int>(bytes), is_signed != 0, key, offset},
                {pointer<char>(scale), pointer<char>(scale), pointer<char>(zero_point)},
                static_cast<int64_t>(blocks),
                pointer<char>(block_scales),
                fresh});
  }

 private:
  const Kernels& kernels_;
  const Program plan_;
};

}  // namespace
}  // namespace qfast

NB_MODULE(_native, m) {
  using namespace qfast;
  using without_gil = nb::call_guard<nb::gil_scoped_release>;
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
        pack_bits(pointer<char>(codes), bytes, bits, count, pointer<uint8_t>(stream));
      },
      without_gil());
  m.def(
      "unpack_bits",
      [](uintptr_t stream, int bytes, int bits, int64_t count, uintptr_t codes) {
        unpack_bits(pointer<uint8_t>(stream), bytes, bits, count, pointer<char>(codes));
      },
      without_gil());

  nb::class_<Kernel>(m, "Kernel")
      .def(nb::init<const std::string&, const nb::bytes&>())
      .def("contiguous", &Kernel::contiguous, without_gil())
      .def("strided", &Kernel::strided, without_gil());
}
