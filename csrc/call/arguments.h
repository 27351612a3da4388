// What Python passes to both compiled modules: addresses and sizes, and no torch type. Python has
// checked them all.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "call/computation.h"
#include "call/layout.h"
#include "call/matrices.h"
#include "call/operands.h"

namespace qfast {

using without_gil = nanobind::call_guard<nanobind::gil_scoped_release>;

// `Operands` in qfast/_backends/compiled.py, and its `dims`.
using Dims = std::vector<std::array<int64_t, 6>>;
using Arguments =
    std::tuple<Dims, uintptr_t, uintptr_t, std::array<uint64_t, 5>, std::array<uintptr_t, 4>>;

template <class T = char>
T* pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

inline Layout layout_of(const Dims& given) {
  std::vector<Dim> dims;
  for (const auto& d : given) dims.push_back({d[0], {d[1], d[2], d[3], d[4]}, d[5]});
  return Layout(std::move(dims));
}

inline Layout layout_of(const Arguments& arguments) { return layout_of(std::get<0>(arguments)); }

inline Operands operands_of(const Arguments& arguments, bool fresh) {
  const auto [data, bytes, is_signed, key, offset] = std::get<3>(arguments);
  const auto [scale, zero_point, blocks, block_scales] = std::get<4>(arguments);
  return {pointer(std::get<1>(arguments)),
          pointer(std::get<2>(arguments)),
          {pointer(data), static_cast<int>(bytes), is_signed != 0, key, offset},
          {pointer(scale), pointer(scale), pointer(zero_point)},
          static_cast<int64_t>(blocks),
          pointer(block_scales),
          fresh};
}

// `Computation` in qfast/_backends/compiled.py.
using ComputationArguments = std::tuple<nanobind::bytes, std::vector<std::tuple<uint64_t, Dims>>,
                                        std::vector<uintptr_t>, uintptr_t, std::array<uint64_t, 5>>;

inline Computation computation_of(const ComputationArguments& arguments) {
  const auto& [how, inputs, addresses, dst, noise] = arguments;
  const auto [data, bytes, is_signed, key, offset] = noise;
  Computation computation{
      {}, {}, pointer(dst), {pointer(data), static_cast<int>(bytes), is_signed != 0, key, offset}};
  if (how.size() != sizeof(Arithmetic))
    throw std::runtime_error("qfast's compiled module is out of date: install qfast again");
  std::memcpy(&computation.how, how.c_str(), how.size());
  computation.inputs.reserve(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& [dtype, dims] = inputs[i];
    check_memory({pointer(addresses[i]), computation.dst, computation.noise, {}});
    computation.inputs.push_back(
        {pointer(addresses[i]), static_cast<DType>(dtype), layout_of(dims)});
  }
  return computation;
}

inline Matrices matrices_of(const std::array<uintptr_t, 6>& addresses,
                            const std::array<int64_t, 4>& sizes, uint64_t key, const char* tables) {
  const auto [a, b, which, totals, a_scales, b_scales] = addresses;
  const auto [batch, rows, length, columns] = sizes;
  return {pointer<uint64_t>(a),
          pointer<uint64_t>(b),
          pointer<int64_t>(which),
          pointer<uint64_t>(totals),
          pointer<uint64_t>(a_scales),
          pointer<uint64_t>(b_scales),
          batch,
          rows,
          length,
          columns,
          key,
          tables};
}

}  // namespace qfast
