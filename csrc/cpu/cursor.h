// Walks the elements of a layout.
#pragma once

#include "call/layout.h"

namespace qfast {

class Cursor {
 public:
  Cursor(const Layout& layout, int64_t position) : layout_(layout), position_(position) {
    for (int d = 0; d < layout.ndim(); ++d) {
      index_[d] = position % layout[d].size;
      position /= layout[d].size;
      at_.add(layout[d].stride, index_[d]);
    }
  }

  Cursor(const Cursor& other) : layout_(other.layout_), position_(other.position_), at_(other.at_) {
    std::copy_n(other.index_.begin(), layout_.ndim(), index_.begin());
  }

  int64_t position() const { return position_; }
  const Offsets& at() const { return at_; }
  int64_t left_in_run() const { return layout_[0].size - index_[0]; }

  // The current element's scale, and how many elements before it in this run share that.
  int64_t scale() const {
    int64_t offset = 0;
    for (int d = 0; d < layout_.ndim(); ++d)
      offset += index_[d] / layout_[d].block * layout_[d].stride.scale;
    return offset;
  }
  int64_t phase() const { return index_[0] % layout_[0].block; }

  // Moves over `count` elements. Calls `visit(offsets, done, length)` for each run along dimension
  // 0.
  template <class Visit>
  void walk(int64_t count, Visit visit) {
    for (int64_t done = 0; done < count;) {
      const int64_t length = std::min(count - done, left_in_run());
      visit(at_, done, length);
      advance(length);
      done += length;
    }
  }

  void skip(int64_t count) {
    walk(count, [](const Offsets&, int64_t, int64_t) {});
  }

  // Moves within a run, or to its end.
  void advance(int64_t length) {
    position_ += length;
    for (int d = 0; d < layout_.ndim(); ++d, length = 1) {
      index_[d] += length;
      at_.add(layout_[d].stride, length);
      if (index_[d] < layout_[d].size) return;
      at_.add(layout_[d].stride, -index_[d]);
      index_[d] = 0;
    }
  }

 private:
  const Layout& layout_;
  int64_t position_;
  Offsets at_{};
  std::array<int64_t, Layout::max_dims> index_;
};

}  // namespace qfast
