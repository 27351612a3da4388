// qfast._native. It sees addresses and sizes, and no torch type. Python has checked them all.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <stdexcept>

#include "cpu/quantize.h"
#include "cpu/system.h"

namespace nb = nanobind;

namespace qfast {
namespace {

using Sizes = std::vector<int64_t>;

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
  Kernel(const std::string& build, const nb::bytes& plan) : kernels_(usable_kernels(build)) {
    if (plan.size() != sizeof plan_) {
      throw std::runtime_error("qfast's compiled module is out of date: install qfast again");
    }
    std::memcpy(&plan_, plan.c_str(), sizeof plan_);
  }

  void contiguous(uintptr_t src, uintptr_t dst, int64_t count, uint64_t key, uint64_t offset,
                  bool fresh) const {
    const Layout layout(count, {bytes_of(plan_.input), bytes_of(plan_.output), 1});
    run(layout, src, dst, {nullptr, 0, false, key, offset}, fresh);
  }

  void strided(const Sizes& shape, uintptr_t src, const Sizes& src_strides, uintptr_t dst,
               const Sizes& dst_strides, const Noise& noise, const Sizes& noise_strides,
               bool fresh) const {
    std::vector<Dim> dims;
    for (size_t d = 0; d < shape.size(); ++d) {
      dims.push_back({shape[d], {src_strides.at(d), dst_strides.at(d), noise_strides.at(d)}});
    }
    run(Layout(std::move(dims)), src, dst, noise, fresh);
  }

 private:
  void run(const Layout& layout, uintptr_t src, uintptr_t dst, const Noise& noise,
           bool fresh) const {
    if (layout.count() > 0 && (src == 0 || dst == 0 || (noise.bytes > 0 && !noise.data))) {
      throw std::invalid_argument("a tensor has elements but no memory: its storage was freed");
    }
    quantize({kernels_, plan_, layout, pointer<char>(src), pointer<char>(dst), noise, fresh});
  }

  const Kernels& kernels_;
  Plan plan_;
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

  nb::class_<Noise>(m, "Noise")
      .def_static("seeded", [](uint64_t key,
                               uint64_t offset) { return Noise{nullptr, 0, false, key, offset}; })
      .def_static("given", [](uintptr_t data, int bytes, bool is_signed) {
        return Noise{pointer<char>(data), bytes, is_signed};
      });

  nb::class_<Kernel>(m, "Kernel")
      .def(nb::init<const std::string&, const nb::bytes&>())
      .def("contiguous", &Kernel::contiguous, without_gil())
      .def("strided", &Kernel::strided, without_gil());
}
