// The loops of a matrix product, compiled once for each instruction set. A tile of the result takes
// each step together, so no step waits for another, and the rounding is an ordinary `RoundLoop`.
#include "core/summation.h"
#include "cpu/transfer.h"

namespace qfast::QFAST_ISA {
namespace {

constexpr int lanes = Lanes<V64>::count;

// Consecutive elements of the result.
class Tile {
 public:
  Tile(const Matrices& matrices, int64_t first, int64_t count)
      : matrices_(matrices), first_(first), count_(count), padded_(whole_granules(count)) {
    for (int64_t done = 0; done < count; done += pieces_[piece_count_++].length) {
      const Matrices::Start start = matrices.start(first + done);
      const int64_t left = matrices.columns - start.column;
      pieces_[piece_count_] = {start.a, start.b, left < count - done ? left : count - done};
      whole_vectors_ &= pieces_[piece_count_].length % lanes == 0;
    }
  }

  QFAST_INLINE int vectors() const { return static_cast<int>(padded_ / lanes); }

  // A piece's last vector runs into the next piece, which then overwrites it.
  void load(int64_t k, V64* a, V64* b) const {
    char *to_a = reinterpret_cast<char*>(a), *to_b = reinterpret_cast<char*>(b);
    const int64_t columns = matrices_.columns, row = k * columns;
    for (const Piece* piece = pieces_; piece != pieces_ + piece_count_; ++piece) {
      const V64 factor = splat<V64>(piece->a[k]);
      const uint64_t* from = piece->b + row;
      const int64_t length = piece->length;
      for (int64_t j = 0; j < length; j += lanes) {
        // The next row may be a page away, where the processor would not look for it.
        prefetch<1>(reinterpret_cast<uintptr_t>(from + j) + 8 * columns);
        store(to_a + 8 * j, factor);
        store(to_b + 8 * j, QFAST_ISA::load<V64>(from + j));
      }
      to_a += 8 * length, to_b += 8 * length;
    }
    for (int64_t j = 0; j < padded_ - count_; j += lanes) {
      store(to_a + 8 * j, V64{});
      store(to_b + 8 * j, V64{});
    }
  }

  template <class Step>
  QFAST_INLINE bool visit(int64_t k, Step step) const {
    if (!whole_vectors_) return false;
    const int64_t columns = matrices_.columns;
    int i = 0;
    for (const Piece *piece = pieces_, *last = pieces_ + piece_count_; piece != last; ++piece) {
      const V64 factor = splat<V64>(piece->a[k]);
      const uint64_t* from = piece->b + k * columns;
      for (const uint64_t* end = from + piece->length; from < end; from += lanes) {
        prefetch<1>(reinterpret_cast<uintptr_t>(from) + 8 * columns);
        step(i++, factor, QFAST_ISA::load<V64>(from));
      }
    }
    return true;
  }

  void draw(int64_t number) {
    const uint64_t index = static_cast<uint64_t>(number) * matrices_.count() + first_;
    const int64_t count = (index % 4 + padded_ + 3) / 4;
    uint64_t counters[sum_tile / 4 + philox_batch];
    for (int64_t i = 0; i < count + philox_batch - 1; ++i) counters[i] = index / 4 + i;
    philox_at(matrices_.key, counters, count, all_words_);
    words_ = all_words_ + index % 4;
  }

  void round(V64* x, const Rounding<uint64_t>& rounding, const TableLayout& table) const {
    char* data = reinterpret_cast<char*>(x);
    const Run run{data, data, words_, padded_, false, reinterpret_cast<uintptr_t>(data)};
    if (table.exists()) {
      return choose_table_loop(rounding.mode, DType::float64)(table.in(matrices_.tables), rounding,
                                                              run);
    }
    choose_round_loop(rounding.shape, rounding.mode, DType::float64)(rounding, run);
  }

  void collapse(V64* heads, const V64* tails, const Rounding<uint64_t>& rounding) const {
    const Constants<V64> k = broadcast<V64>(rounding).constants;
    with_constant<Shape::grid, Shape::posit>(rounding.shape, [&](auto s) {
      with_constant<Mode::nearest_even, Mode::stochastic_c>(rounding.mode, [&](auto m) {
        constexpr Mode mode = decltype(m)::value;
        for (int i = 0; i < vectors(); ++i) {
          const V64 noise = is_stochastic(mode) ? load_noise<V64>(words_ + i * lanes) : V64{};
          heads[i] = QFAST_ISA::collapse<decltype(s)::value, mode>({heads[i], tails[i]}, noise, k);
        }
      });
    });
  }

 private:
  struct Piece {  // of one row
    const uint64_t *a, *b;
    int64_t length;
  };

  const Matrices& matrices_;
  const int64_t first_, count_, padded_;
  int piece_count_ = 0;
  bool whole_vectors_ = true;  // each piece is
  Piece pieces_[sum_tile];
  uint32_t all_words_[sum_tile + 4 * philox_batch];
  const uint32_t* words_ = nullptr;
};

}  // namespace

void sum_elements(const Summing& summing, const Matrices& matrices, int64_t first, int64_t count) {
  constexpr int capacity = sum_tile / lanes;
  V64 totals[capacity] = {};
  std::memcpy(totals, matrices.totals + first, 8 * count);
  Tile tile(matrices, first, count);
  Summation<V64, capacity, Tile> summation(summing, tile);
  if (summing.exact) {
    Quire quires[quire_tile];
    summation.exactly(matrices.length, totals, quires);
  } else {
    summation.stepwise(matrices.length, totals);
  }
  std::memcpy(matrices.totals + first, totals, 8 * count);
}

}  // namespace qfast::QFAST_ISA
