// A matrix unit's product, compiled once for each instruction set. A panel of the result takes each
// block together. The block's operands are staged first, so each is prepared once for the panel.
#include "core/units/order.h"
#include "cpu/transfer.h"

namespace qfast::QFAST_ISA {
namespace {

constexpr int lanes = Lanes<V64>::count;

constexpr int together = 4;  // rows. A panel is padded to a multiple with rows of zeros

constexpr int padded(int height) { return (height + together - 1) / together * together; }

// Of those rows, and one vector of columns.
struct StagedTerms {
  QFAST_INLINE Operand<V64> a(int t, int i) const {
    return {splat<V64>(rows.values[t * together + i]), splat<V64>(rows.powers[t * together + i])};
  }
  QFAST_INLINE Operand<V64> b(int t) const {
    return {load<V64>(columns.values + t * lanes), load<V64>(columns.powers + t * lanes)};
  }

  struct {
    const uint64_t *values, *powers;
  } rows, columns;
};

// Its sums lie by vectors of columns, and within each by rows. Lanes past the last column take
// whatever follows in b, and are dropped.
class PanelEngine {
 public:
  PanelEngine(const Unit& unit, const Matrices& matrices, const Panel& panel, uint64_t* scratch)
      : unit_(unit),
        matrices_(matrices),
        start_(matrices.start(panel.first)),
        scales_(matrices.scales(panel.first, unit.scale_block)),
        height_(panel.height),
        across_((panel.width + lanes - 1) / lanes),
        block_(static_cast<int>(unit.block)),
        a_{scratch, scratch + panel_height * block_},
        b_{a_.powers + panel_height * block_, a_.powers + (panel_height + panel_width) * block_} {}

  QFAST_INLINE int vectors() const { return padded(height_) * across_; }

  template <class Model>
  QFAST_NEVER_INLINE void add_block(const Block& block, V64* sums) {
    stage(block);
    prepare<Model>(a_, padded(height_) * block_, unit_.lowest_a);
    prepare<Model>(b_, across_ * lanes * block_, unit_.lowest_b);
    const Unit unit = unit_;  // a copy, which no store can change
    const Staged a = a_, b = b_;
    for (int v = 0, height = padded(height_), count = block_; v < across_; ++v) {
      const int column = v * lanes * count;
      for (int row = 0; row < height * count; row += together * count, sums += together) {
        const StagedTerms terms{{a.values + row, a.powers + row},
                                {b.values + column, b.powers + column}};
        const auto c = by_row<together>([&](int i) QFAST_INLINE_LAMBDA { return sums[i]; });
        const auto next = Model::add_block(unit, c, terms);
        QFAST_UNROLL
        for (int i = 0; i < together; ++i) sums[i] = next.at[i];
      }
    }
  }

  void round(V64* x, const Rounding<uint64_t>& rounding) const {
    if (rounding.mode == Mode::toward_zero && truncate(x, rounding)) return;
    const int64_t count = whole_granules(vectors() * lanes);
    for (int i = vectors(); i < count / lanes; ++i) x[i] = V64{};
    char* data = reinterpret_cast<char*>(x);
    const Run run{data, data, nullptr, count, false, reinterpret_cast<uintptr_t>(data)};
    choose_round_loop(rounding.shape, rounding.mode, DType::float64)(rounding, run);
  }

 private:
  struct Staged {
    uint64_t *values, *powers;  // until `prepare`, the elements and any scales
  };

  // Rounds toward zero by clearing bits, if every sum is zero or normal.
  bool truncate(V64* x, const Rounding<uint64_t>& rounding) const {
    const Constants<uint64_t>& k = rounding.constants;
    const V64 least = splat<V64>(unit_.lowest_sum), most = splat<V64>(k.cap.positive);
    const int count = vectors();
    V64 outside{};  // in its sign bits
    QFAST_UNROLL_SOME
    for (int i = 0; i < count; ++i) {
      const V64 size = magnitude_of(x[i]);
      outside |= ((size - least) & (0 - size)) | (most - size);
    }
    if (any_less(outside, V64{})) return false;
    const V64 kept = splat<V64>(~uint64_t{0} << (64 - k.kept_limit));
    QFAST_UNROLL_SOME
    for (int i = 0; i < count; ++i) x[i] = plus(x[i] & kept, V64{});  // a zero is +0
    return true;
  }

  void stage(const Block& block) const {
    const int64_t length = matrices_.length, columns = matrices_.columns;
    const int height = height_, across = across_, count = block_;
    const Staged a = a_, b = b_;
    const Matrices::Scales scales = scales_;
    for (int t = 0; t < count; ++t) {
      // Padding has the scale of the block's first product, which is NaN only if the sum is.
      const bool exists = block.index(t) < block.end;
      const int64_t k = exists ? block.index(t) : block.first;
      const uint64_t *from_a = start_.a + k, *from_b = start_.b + k * columns;
      copy_rows(from_a, length, exists ? height : 0, a.values + t * together);
      for (int v = 0; v < across; ++v)
        store(b.values + (v * count + t) * lanes, exists ? load<V64>(from_b + v * lanes) : V64{});
      // The next block's rows may be pages away, where the processor would not look for them.
      prefetch<8 * panel_width>(reinterpret_cast<uintptr_t>(from_b) + 8 * count * columns);
      if (!scales.a) continue;
      const int64_t number = k / unit_.scale_block;
      from_a = scales.a + number, from_b = scales.b + number * columns;
      copy_rows(from_a, scales.length, height, a.powers + t * together);
      for (int v = 0; v < across; ++v)
        store(b.powers + (v * count + t) * lanes, load<V64>(from_b + v * lanes));
    }
  }

  // Rows from `filled` on get zeros.
  QFAST_INLINE void copy_rows(const uint64_t* from, int64_t stride, int filled,
                              uint64_t* to) const {
    const int count = block_;
    for (int first = 0, height = height_; first < height; first += together) {
      QFAST_UNROLL
      for (int i = 0; i < together; ++i)
        to[first * count + i] = first + i < filled ? from[(first + i) * stride] : 0;
    }
  }

  // It runs on to the end of a vector, for which each array has room.
  template <class Model>
  QFAST_INLINE void prepare(Staged staged, int count, uint64_t lowest) const {
    const bool scaled = scales_.a;
    for (int i = 0; i < count; i += lanes) {
      const V64 scale = scaled ? load<V64>(staged.powers + i) : splat<V64>(Binary64::one);
      const Operand<V64> x =
          Model::operand(load<V64>(staged.values + i), scale, splat<V64>(lowest));
      store(staged.values + i, x.value);
      store(staged.powers + i, x.power);
    }
  }

  const Unit& unit_;
  const Matrices& matrices_;
  const Matrices::Start start_;
  const Matrices::Scales scales_;
  const int height_, across_, block_;
  const Staged a_, b_;
};

}  // namespace

void sum_panel(const Summing& summing, const Matrices& matrices, const Panel& panel,
               uint64_t* scratch) {
  constexpr int capacity = panel_height * panel_width / lanes;
  V64 totals[capacity];
  PanelEngine engine(summing.unit, matrices, panel, scratch);
  // Calls `copy(vector, place, bytes)` for the elements of the result.
  const auto each_vector = [&](auto copy) {
    for (int column = 0; column < panel.width; column += lanes) {
      V64* vectors = totals + column / lanes * padded(panel.height);
      uint64_t* place = matrices.totals + panel.first + column;
      for (int row = 0; row < panel.height; ++row, place += matrices.columns) {
        if (panel.width - column >= lanes) {
          copy(vectors + row, place, sizeof(V64));
        } else {
          copy(vectors + row, place, 8 * (panel.width - column));
        }
      }
    }
  };
  std::memset(totals, 0, engine.vectors() * sizeof(V64));
  each_vector([](V64* total, uint64_t* place, size_t bytes) { std::memcpy(total, place, bytes); });
  UnitSummation<V64, capacity, PanelEngine>(summing, engine).sum(matrices.length, totals);
  each_vector([](V64* total, uint64_t* place, size_t bytes) { std::memcpy(place, total, bytes); });
}

}  // namespace qfast::QFAST_ISA
