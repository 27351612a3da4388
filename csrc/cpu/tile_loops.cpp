// The loops of tiles.h, compiled once for each instruction set that has vectors.
#include "cpu/build.h"

#if QFAST_VECTOR_BYTES > 0
#include "core/by_addition.h"
#include "core/round.h"
#include "core/scaling.h"
#include "cpu/tile_maxima.h"

namespace qfast::QFAST_ISA {
namespace {

using C = Working<V32>;
using Adder = ByAddition<V32>;
constexpr int lanes = Lanes<V32>::count;
constexpr ScaleArithmetic<V32> w{false};

QFAST_INLINE V32 factor_at(const char* factors, int64_t block) {
  return splat<V32>(load<uint32_t>(factors + 4 * block));
}

// Its top half is the nearest bfloat16.
QFAST_INLINE V32 nearest_bfloat16(V32 x) { return x + 0x7FFF + (x >> 16 & 1); }

bool are_ordinary(const Plan& plan, const char* amax, const char* before, const char* after,
                  int64_t count) {
  const Constants<uint64_t>& k = plan.rounding.constants;
  // `fold_scales` adds numbers up to 2^24 times a result.
  uint64_t limit = min<uint64_t>(plan.scaling.largest, C::infinity - (25u << C::man_bits));
  if (plan.stores) limit = min<uint64_t>(limit, plan.storing.constants.cap.positive);
  const V32 furthest = splat<V32>(max<uint64_t>(k.cap.positive, k.cap.negative ^ C::sign));
  const V32 smallest = splat<V32>(k.smallest);
  const bool divides = plan.scaling.divides();
  // As unsigned patterns, so that NaN of either sign is the largest.
  V32 quotients{}, widest{}, least_below = ~V32{};
  for (int64_t at = 0; at < 4 * count; at += sizeof(V32)) {
    const V32 a = load<V32>(amax + at), b = load<V32>(before + at), c = load<V32>(after + at);
    quotients = max_of(quotients, divides ? w.div(a, b) : w.mul(a, b));
    widest = max_of(widest, c);
    // A block of zeros has a factor of zero. Less one, that is the largest unsigned number.
    least_below = min_unsigned(least_below, c - 1);
  }
  const V32 finest = least_below == ~V32{} ? splat<V32>(C::one) : w.mul(least_below + 1, smallest);
  const auto unusual = (quotients > splat<V32>(k.ordinary)) |
                       (w.mul(widest, furthest) > splat<V32>(limit)) |
                       (finest <= splat<V32>(C::smallest_normal));
  return !any_less(V32(unusual), V32{});
}

// Calls `step(src, dst, i, row)` for each granule: its input, its row's output, and where it lies.
template <int64_t src_bytes, class Step>
QFAST_INLINE void for_granules(const Tile tile, Step step) {
  for (int64_t row = 0; row < tile.rows; ++row) {
    const char* src = tile.src + row * tile.src_step;
    char* dst = tile.dst + row * tile.dst_step;
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(src) + tile.prefetch_bytes;
    for (int64_t i = 0; i < tile.count; i += tile_granule) {
      prefetch<tile_granule * src_bytes>(ahead + i * src_bytes);
      step(src + i * src_bytes, dst, i, row);
    }
  }
}

// The factor of the vector that lies `j` elements into the granule at `i`.
template <bool columns>
QFAST_INLINE V32 factor_of(const char* factors, int shift, int64_t i, int j) {
  if constexpr (columns) return load<V32>(factors + 4 * (i + j));
  return factor_at(factors, (i + j / 16 * 16) >> shift);
}

// A float32 to a lane. It serves every dtype, mode and direction.
template <DType dtype, Mode mode, bool divides, bool columns>
void round_in_order(const Plan& plan, const Tile tile, const char* before, const char* after) {
  const Rounding<V32> rounding = broadcast<V32>(plan.rounding);
  const Adder by_addition(plan.rounding.constants);
  const bool stores = dtype == DType::bfloat16 && plan.stores;
  for_granules<bytes<dtype>>(
      tile, [&](const char* src, char* dst, int64_t i, int64_t row) QFAST_INLINE_LAMBDA {
        V32 y[tile_granule / lanes];
        QFAST_UNROLL
        for (int j = 0; j < tile_granule; j += lanes) {
          const V32 b = factor_of<columns>(before, tile.shift, i, j);
          V32 x = load_working<dtype>(src + j * bytes<dtype>);
          x = divides ? w.div(x, b) : w.mul(x, b);
          if constexpr (mode == Mode::nearest_even) {
            x = by_addition(x);
          } else {
            const V32 noise = load<V32>(tile.words + row * tile.count + i + j);
            x = round_lanes<Shape::grid, mode, Path::fast>(x, noise, rounding);
          }
          y[j / lanes] = w.mul(x, factor_of<columns>(after, tile.shift, i, j));
        }
        if (stores) {
          QFAST_UNROLL
          for (V32& each : y) each = nearest_bfloat16(each);
        }
        if (!tile.stream)
          prefetch<tile_granule * bytes<dtype>>(address_ahead(dst + i * bytes<dtype>));
        store_all<dtype>(dst + i * bytes<dtype>, y, tile.stream);
      });
}

// Whether magnitudes can be rounded alone, and their signs put back.
bool is_symmetric(const Constants<uint64_t>& k) {
  return k.cap.negative == (k.cap.positive | C::sign) && k.missing_zero == 0;
}

// `Adder` for magnitudes. It returns the large number, whose last bit is the grid's step there.
struct LargeNumber {
  explicit QFAST_INLINE LargeNumber(const Constants<uint64_t>& k)
      : cap(splat<V32>(k.cap.positive)),
        least(splat<V32>(Adder::base(k) << C::man_bits)),
        above(splat<V32>(Adder::fewest_dropped(k) << C::man_bits)) {}

  QFAST_INLINE V32 operator()(V32 capped) const {
    return max((capped & C::infinity) + above, least);
  }

  const V32 cap, least, above;
};

QFAST_INLINE V32 add_and_take(V32 x, V32 large) {
  return V32((as_real(x) + as_real(large)) - as_real(large));
}

// Two bfloat16s to a lane. `change(magnitudes, first, second)` takes two entries for each block.
template <class Change>
QFAST_INLINE void change_pairs(const Tile tile, const char* first, const char* second,
                               Change change) {
  for_granules<2>(tile, [&](const char* src, char* dst, int64_t i, int64_t) QFAST_INLINE_LAMBDA {
    V32 y[tile_granule / 2 / lanes];
    QFAST_UNROLL
    for (int j = 0; j < tile_granule; j += 2 * lanes) {
      const auto entry = [&](const char* entries) QFAST_INLINE_LAMBDA {
        const V32 low = factor_of<false>(entries, tile.shift, i, j);
        if constexpr (lanes <= 8) return low;
        return lane_numbers() < 8 ? low : factor_of<false>(entries, tile.shift, i, j + 16);
      };
      const V32 x = load<V32>(src + 2 * j), magnitudes = x & 0x7FFF7FFF;
      y[j / 2 / lanes] = change(magnitudes, entry(first), entry(second)) | (x ^ magnitudes);
    }
    if (!tile.stream) prefetch<2 * tile_granule>(address_ahead(dst + 2 * i));
    store_all<DType::float32>(dst + 2 * i, y, tile.stream);
  });
}

void round_pairs(const Plan& plan, const Tile& tile, const char* before, const char* after) {
  const LargeNumber large(plan.rounding.constants);
  change_pairs(tile, before, after, [&](V32 magnitudes, V32 b, V32 a) QFAST_INLINE_LAMBDA {
    const auto round = [&](V32 x) QFAST_INLINE_LAMBDA {
      x = min(w.mul(x, b), large.cap);
      return nearest_bfloat16(w.mul(add_and_take(x, large(x)), a));
    };
    return round(magnitudes << 16) >> 16 | (round(magnitudes & 0xFFFF0000) & 0xFFFF0000);
  });
}

// A power of two moves the grid instead of the elements, and then only the additions need 32 bits.
void fold_scales(const Plan& plan, Tile tile, const char* after) {
  const LargeNumber large(plan.rounding.constants);
  const auto twice = [](V32 x) { return x | x >> 16; };
  const V16 above = V16(twice(large.above));
  constexpr int64_t most = 256;
  alignas(64) char caps[4 * most], leasts[4 * most];
  for (int64_t left = tile.count; left > 0; left -= tile.count, after += 4 * most) {
    tile.count = left < most << tile.shift ? left : most << tile.shift;
    for (int64_t at = 0; at < 4 * tile.count >> tile.shift; at += sizeof(V32)) {
      store(caps + at, twice(w.mul(large.cap, load<V32>(after + at))));
      store(leasts + at, twice(w.mul(large.least, load<V32>(after + at))));
    }
    change_pairs(tile, caps, leasts, [&](V32 magnitudes, V32 cap, V32 least) QFAST_INLINE_LAMBDA {
      const V32 x = V32(min_of(V16(magnitudes), V16(cap)));
      const V32 both = V32(max_of(V16(x & 0x7F807F80) + above, V16(least)));
      // The low one is harmless below the high one: it adds an even number of steps, and few.
      return add_and_take(x << 16, both << 16) >> 16 | add_and_take(x & 0xFFFF0000, both);
    });
    tile.src += 2 * tile.count;
    tile.dst += 2 * tile.count;
  }
}

// The sum's low bits count steps, and the large number's exponent counts binades.
template <DType dtype, bool divides>
void encode(const Plan& plan, const Tile tile, const char* before) {
  const LargeNumber large(plan.rounding.constants);
  const V32 dropped = splat<V32>(C::man_bits - plan.coding.man_bits);
  const V32 sign = splat<V32>(1 << (plan.coding.bits - 1));
  for_granules<bytes<dtype>>(
      tile, [&](const char* src, char* dst, int64_t i, int64_t) QFAST_INLINE_LAMBDA {
        V32 codes[tile_granule / lanes];
        QFAST_UNROLL
        for (int j = 0; j < tile_granule; j += lanes) {
          const V32 x = load_working<dtype>(src + j * bytes<dtype>), a = x & 0x7FFFFFFF;
          const V32 b = factor_of<false>(before, tile.shift, i, j);
          const V32 q = min(divides ? w.div(a, b) : w.mul(a, b), large.cap), added = large(q);
          const V32 steps = V32(as_real(q) + as_real(added)) - added;
          codes[j / lanes] = (steps + shr(added - large.least, dropped)) | (sar(x, 31) & sign);
        }
        store_bytes(dst + i, codes);
      });
}

template <DType dtype>
void round_tile(const Plan& plan, const Tile& tile, const char* before, const char* after) {
  const Constants<uint64_t>& k = plan.rounding.constants;
  const bool nearest = plan.rounding.mode == Mode::nearest_even;
  if (dtype == DType::bfloat16 && nearest && tile.shift > 0 && is_symmetric(k) &&
      !plan.scaling.divides() && !plan.output_code_bytes) {
    const bool folds = plan.scaling.rule == Rule::power_of_two && k.cap.positive % (1 << 16) == 0 &&
                       Adder::fewest_dropped(k) >= 16;
    return folds ? fold_scales(plan, tile, after) : round_pairs(plan, tile, before, after);
  }
  with_constant<false, true>(plan.scaling.divides(), [&](auto d) {
    constexpr bool divides = decltype(d)::value;
    if (plan.output_code_bytes) return encode<dtype, divides>(plan, tile, before);
    with_constant<false, true>(tile.shift == 0, [&](auto c) {
      constexpr bool columns = decltype(c)::value;
      (nearest
           ? round_in_order<dtype, Mode::nearest_even, divides, columns>
           : round_in_order<dtype, Mode::stochastic, divides, columns>)(plan, tile, before, after);
    });
  });
}

template <DType dtype>
constexpr TileLoops loops{TileMaxima<dtype>::find, TileMaxima<dtype>::of_row, are_ordinary,
                          round_tile<dtype>};

bool serves(const Plan& plan) {
  const Rounding<uint64_t>& rounding = plan.rounding;
  if (plan.staged != DType::float32 || plan.input == DType::float64 || plan.input_code_bytes ||
      plan.element_table.exists() || rounding.shape != Shape::grid ||
      rounding.constants.ordinary >= C::infinity) {
    return false;
  }
  // To nearest, a guard changes nothing but quotients that are not finite.
  const bool adds = rounding.mode == Mode::nearest_even && Adder::serves(rounding);
  if (plan.output_code_bytes) {
    return adds && plan.output_code_bytes == 1 && plan.coding.family == Family::floating &&
           is_symmetric(rounding.constants);
  }
  return plan.output == plan.input &&
         (adds || (rounding.mode == Mode::stochastic && !plan.scaling.guarded));
}

}  // namespace

const TileLoops* choose_tile_loops(const Plan& plan) {
  if (!serves(plan)) return nullptr;
  return plan.input == DType::float32    ? &loops<DType::float32>
         : plan.input == DType::bfloat16 ? &loops<DType::bfloat16>
                                         : &loops<DType::float16>;
}

}  // namespace qfast::QFAST_ISA
#else
const qfast::TileLoops* qfast::QFAST_ISA::choose_tile_loops(const Plan&) { return nullptr; }
#endif
