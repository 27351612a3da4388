// The dimensions that strided operands share, in the order of the output's memory.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <vector>

namespace qfast {

// Strides and positions. `src` and `dst` count bytes. `noise` counts bytes of given noise, or
// elements in row-major order when the noise is seeded. `scale` counts scales, and moves once a
// block.
struct Offsets {
  int64_t src, dst, noise, scale;

  constexpr void add(const Offsets& step, int64_t times) {
    src += step.src * times;
    dst += step.dst * times;
    noise += step.noise * times;
  }
};

struct Dim {
  int64_t size;
  Offsets stride;
  int64_t block;  // how many elements in a row share a scale, from 1 to `size`
};

class Layout {
 public:
  // Dimensions of size 1 are dropped, and 2^63 elements cannot fill more of the others than this.
  static constexpr int max_dims = 64;

  Layout(int64_t size, Offsets stride) : count_(size), ndim_(1) { dims_[0] = {size, stride, size}; }

  explicit Layout(std::vector<Dim> dims) {
    for (const Dim& dim : dims) count_ = dim.size == 0 ? 0 : count_;
    std::stable_sort(dims.begin(), dims.end(), [](const Dim& a, const Dim& b) {
      return std::abs(a.stride.dst) < std::abs(b.stride.dst);
    });
    for (const Dim& dim : dims) {
      if (count_ == 0 || dim.size == 1) continue;
      count_ *= dim.size;
      append(dim);
    }
    if (ndim_ == 0) dims_[ndim_++] = {count_, {}, 1};
  }

  int64_t count() const { return count_; }
  int ndim() const { return ndim_; }
  // Dimension 0 moves fastest.
  const Dim& operator[](int d) const { return dims_[d]; }

  // Whether the walk meets the elements in row-major order, for seeded noise.
  bool in_row_major_order() const { return is_dense(&Offsets::noise, 1); }

  // Whether each step of the walk moves an operand on by `step`.
  bool is_dense(int64_t Offsets::* operand, int64_t step) const {
    for (int d = 0; d < ndim_; step *= dims_[d++].size) {
      if (dims_[d].stride.*operand != step) return false;
    }
    return true;
  }

  // Whether the walk meets whole blocks one after another, with their scales in that order too.
  bool scales_in_order() const {
    int64_t step = dims_[0].size / dims_[0].block;
    if (dims_[0].size % dims_[0].block != 0 || (step > 1 && dims_[0].stride.scale != 1))
      return false;
    for (int d = 1; d < ndim_; step *= dims_[d++].size) {
      if (dims_[d].block != 1 || dims_[d].stride.scale != step) return false;
    }
    return true;
  }

  // The same elements, sharing one scale.
  Layout as_one_block() const {
    std::vector<Dim> dims(dims_.begin(), dims_.begin() + ndim_);
    for (Dim& dim : dims) dim.block = dim.size;
    return Layout(std::move(dims));
  }

  // Shortens a dimension, and gives it scales at another stride.
  void cut(int d, int64_t size, int64_t scale_stride) {
    count_ = count_ / dims_[d].size * size;
    dims_[d].size = size;
    dims_[d].stride.scale = scale_stride;
  }

 private:
  // Merges a dimension into the last where every operand, the scales too, simply goes on.
  void append(const Dim& outer) {
    if (ndim_ > 0) {
      Dim& inner = dims_[ndim_ - 1];
      Offsets end{};
      end.add(inner.stride, inner.size);
      const bool goes_on = end.src == outer.stride.src && end.dst == outer.stride.dst &&
                           end.noise == outer.stride.noise;
      const bool one_scale = inner.block == inner.size;
      const bool scales_go_on = outer.block == 1 && inner.size % inner.block == 0 &&
                                outer.stride.scale == inner.size / inner.block * inner.stride.scale;
      if (goes_on && (one_scale || scales_go_on)) {
        if (one_scale) {
          inner.block *= outer.block;
          inner.stride.scale = outer.stride.scale;
        }
        inner.size *= outer.size;
        return;
      }
    }
    dims_[ndim_++] = outer;
  }

  int64_t count_ = 1;
  int ndim_ = 0;
  std::array<Dim, max_dims> dims_;
};

}  // namespace qfast
