// The loops of tiles.h, compiled once for each instruction set that has vectors.
#include "cpu/build.h"

#if QFAST_VECTOR_BYTES > 0
#include "core/round.h"
#include "cpu/tile_errors.h"
#include "cpu/tile_maxima.h"

namespace qfast::QFAST_ISA {
namespace {

// Veltkamp's splitting, which takes ties to even. `x` is zero or normal, and far from overflow.
QFAST_INLINE V32 nearest_bfloat16(V32 x) {
  const auto spread = as_real(x) * 65537.0f;
  return V32(spread + (as_real(x) - spread));
}

bool are_ordinary(const Plan& plan, const BlockScales& blocks, int64_t count) {
  const char *amax = blocks.amax, *before = blocks.before, *after = blocks.after;
  const Constants<uint64_t>& k = plan.rounding.constants;
  // The loops reach numbers up to 2^24 times a result.
  uint64_t limit = min<uint64_t>(plan.scaling.largest, C::infinity - (25u << C::man_bits));
  if (plan.stores) limit = min<uint64_t>(limit, plan.storing.constants.cap.positive);
  // Less its zero point, an element is under four times as large.
  const V32 furthest =
      splat<V32>(Adder::furthest(k) + (blocks.zero_point ? 2 * C::smallest_normal : 0));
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
template <DType dtype, Mode mode, Entry entry, bool columns>
void round_in_order(const Plan& plan, const Tile tile, const BlockScales blocks) {
  const Rounding<V32> rounding = broadcast<V32>(plan.rounding);
  const Adder by_addition(plan.rounding.constants);
  const bool stores = dtype == DType::bfloat16 && plan.stores;
  for_granules<bytes<dtype>>(
      tile, [&](const char* src, char* dst, int64_t i, int64_t row) QFAST_INLINE_LAMBDA {
        V32 y[tile_granule / lanes];
        QFAST_UNROLL
        for (int j = 0; j < tile_granule; j += lanes) {
          y[j / lanes] = round_scaled<entry>(
              load_working<dtype>(src + j * bytes<dtype>), blocks,
              [&](const char* array)
                  QFAST_INLINE_LAMBDA { return factor_of<columns>(array, tile.shift, i, j); },
              [&](V32 x) QFAST_INLINE_LAMBDA {
                if constexpr (mode == Mode::nearest_even) return by_addition(x);
                const V32 noise = load<V32>(tile.words + row * tile.count + i + j);
                return round_lanes<Shape::grid, mode, Path::fast>(x, noise, rounding);
              });
        }
        if (stores) {
          QFAST_UNROLL
          for (V32& each : y) each = nearest_bfloat16(each) | (each & 0x80000000);
        }
        if (!tile.stream)
          prefetch<tile_granule * bytes<dtype>>(address_ahead(dst + i * bytes<dtype>));
        store_all<dtype>(dst + i * bytes<dtype>, y, tile.stream);
      });
}

// The next loops hold two bfloat16s to a lane. This is the block's entry for such a vector, which
// in the widest build may span two blocks.
QFAST_INLINE V32 entry_of(const char* entries, int shift, int64_t i) {
  const V32 first = factor_at(entries, i >> shift);
  if constexpr (lanes <= 8) return first;
  return lane_numbers() < 8 ? first : factor_at(entries, (i + 16) >> shift);
}

// The low and the high results of a vector, from their elements.
QFAST_INLINE V32 scaled_pair(const V32* elements, V32 factor) {
  return nearest_bfloat16(w.mul(elements[0], factor)) >> 16 |
         nearest_bfloat16(w.mul(elements[1], factor));
}

// Stores `results(x, i)` for each vector x of the row. If those are magnitudes, they take its
// signs.
template <bool magnitudes = true, class Results>
QFAST_INLINE void store_pairs(const Tile tile, Results results) {
  for_granules<2>(tile, [&](const char* src, char* dst, int64_t i, int64_t) QFAST_INLINE_LAMBDA {
    V32 y[tile_granule / 2 / lanes];
    QFAST_UNROLL
    for (int j = 0; j < tile_granule; j += 2 * lanes) {
      const V32 x = load<V32>(src + 2 * j);
      y[j / 2 / lanes] = results(x, i + j) | (x & (magnitudes ? 0x80008000 : 0));
    }
    if (!tile.stream) prefetch<2 * tile_granule>(address_ahead(dst + 2 * i));
    store_all<DType::float32>(dst + 2 * i, y, tile.stream);
  });
}

// Calls `step(piece, at)` for pieces of a row of bfloat16s. `at` is the offset of their entries.
template <class Step>
QFAST_INLINE void for_pieces(Tile tile, int64_t size, Step step) {
  for (int64_t done = 0, count = tile.count; done < count; done += size) {
    tile.count = count - done < size ? count - done : size;
    step(tile, 4 * (done >> tile.shift));
    tile.src += 2 * size;
    tile.dst += 2 * size;
  }
}

// In one loop the chain of dependent steps would be too long for the processor to overlap.
void round_pairs(const Plan& plan, const Tile& tile, const char* before, const char* after) {
  const LargeNumber large(plan.rounding.constants);
  V32 rounded[longest_tile_block / lanes];
  for_pieces(tile, longest_tile_block, [&](const Tile piece, int64_t at) QFAST_INLINE_LAMBDA {
    for (uint64_t i = 0; i < uint64_t(piece.count); i += 2 * lanes) {
      const V32 x = load<V32>(piece.src + 2 * i), factor = entry_of(before + at, piece.shift, i);
      const auto round = [&](V32 magnitude) QFAST_INLINE_LAMBDA {
        const V32 capped = min(w.mul(magnitude, factor), large.cap);
        return add_and_take(capped, large(capped));
      };
      rounded[i / lanes] = round(x << 16 & 0x7FFF0000);
      rounded[i / lanes + 1] = round(x & 0x7FFF0000);
    }
    store_pairs(piece, [&](V32, uint64_t i) QFAST_INLINE_LAMBDA {
      return scaled_pair(rounded + i / lanes, entry_of(after + at, piece.shift, i));
    });
  });
}

// Fixed point has one step throughout, so one large number rounds all of it, to +0 and never -0.
bool is_uniform(const Constants<uint64_t>& k) {
  return (Adder::furthest(k) >> C::man_bits) + Adder::fewest_dropped(k) <= Adder::base(k) &&
         k.missing_zero != 0;
}

// As `round_pairs`, for fixed point under a rule that divides.
template <bool shifts>
void round_uniform_pairs(const Plan& plan, const Tile& tile, const BlockScales blocks) {
  const Constants<uint64_t>& k = plan.rounding.constants;
  const V32 highest = splat<V32>(k.cap.positive), lowest = splat<V32>(k.cap.negative);
  const V32 large = splat<V32>(Adder::base(k) << C::man_bits | C::smallest_normal / 2);
  V32 rounded[longest_tile_block / lanes];
  for_pieces(tile, longest_tile_block, [&](const Tile piece, int64_t at) QFAST_INLINE_LAMBDA {
    const BlockScales own = blocks.from(at);
    for (uint64_t i = 0; i < uint64_t(piece.count); i += 2 * lanes) {
      const V32 x = load<V32>(piece.src + 2 * i), scale = entry_of(own.before, piece.shift, i);
      const V32 zero_point = shifts ? entry_of(own.zero_point, piece.shift, i) : V32{};
      const auto round = [&](V32 q) QFAST_INLINE_LAMBDA {
        q = min_unsigned(min(shifts ? w.add(q, zero_point) : q, highest), lowest);
        return V32(as_real(w.add(q, large)) - as_real(shifts ? w.add(large, zero_point) : large));
      };
      rounded[i / lanes] = round(w.div(x << 16, scale));
      rounded[i / lanes + 1] = round(w.div(x & 0xFFFF0000, scale));
    }
    store_pairs<false>(piece, [&](V32, uint64_t i) QFAST_INLINE_LAMBDA {
      return scaled_pair(rounded + i / lanes, entry_of(own.after, piece.shift, i));
    });
  });
}

// A power of two moves the grid instead of the elements, and then only the additions need 32 bits.
void fold_scales(const Plan& plan, const Tile& tile, const char* after) {
  const LargeNumber large(plan.rounding.constants);
  const auto twice = [](V32 x) { return x | x >> 16; };
  const V16 above = V16(twice(large.above));
  constexpr int64_t blocks = 256;
  alignas(64) char caps[4 * blocks], leasts[4 * blocks];
  for_pieces(tile, blocks << tile.shift, [&](const Tile piece, int64_t first) QFAST_INLINE_LAMBDA {
    for (int64_t at = 0; at < 4 * (piece.count >> piece.shift); at += sizeof(V32)) {
      const V32 scale = load<V32>(after + first + at);
      store(caps + at, twice(w.mul(large.cap, scale)));
      store(leasts + at, twice(w.mul(large.least, scale)));
    }
    store_pairs(piece, [&](V32 x, int64_t i) QFAST_INLINE_LAMBDA {
      x = V32(min_unsigned(V16(x & 0x7FFF7FFF), V16(entry_of(caps, piece.shift, i))));
      const V16 least = V16(entry_of(leasts, piece.shift, i));
      const V32 both = V32(max_of(V16(x & 0x7F807F80) + above, least));
      // The low number is harmless below the high one: it adds an even count of steps, and few.
      return add_and_take(x << 16, both << 16) >> 16 | add_and_take(x & 0xFFFF0000, both);
    });
  });
}

// The sum's low bits count steps, and its exponent counts binades.
template <DType dtype, bool divides>
void encode(const Plan& plan, const Tile tile, const char* before) {
  LargeNumber large(plan.rounding.constants);
  const V32 dropped = splat<V32>(C::man_bits - plan.coding.man_bits);
  // An even count of steps, which makes the least binade the first.
  const V32 start = (0 - shr(large.least, dropped)) & 0xFF;
  large.least += start, large.above += start;
  const char sign = static_cast<char>(1 << (plan.coding.bits - 1));
  for_granules<bytes<dtype>>(
      tile, [&](const char* src, char* dst, int64_t i, int64_t) QFAST_INLINE_LAMBDA {
        V32 x[tile_granule / lanes], codes[tile_granule / lanes];
        QFAST_UNROLL
        for (int j = 0; j < tile_granule / lanes; ++j) {
          x[j] = load_working<dtype>(src + j * lanes * bytes<dtype>);
          const V32 a = x[j] & 0x7FFFFFFF, b = factor_of<false>(before, tile.shift, i, j * lanes);
          const V32 q = min(divides ? w.div(a, b) : w.mul(a, b), large.cap);
          const V32 sum = V32(as_real(q) + as_real(large(q)));
          codes[j] = (sum + shr(sum, dropped)) & 0xFF;
        }
        store_bytes(dst + i, codes, x, sign);
      });
}

template <DType dtype>
void round_tile(const Plan& plan, const Tile& tile, const BlockScales& blocks) {
  const char *before = blocks.before, *after = blocks.after;
  const Constants<uint64_t>& k = plan.rounding.constants;
  const bool nearest = plan.rounding.mode == Mode::nearest_even;
  const bool pairs =
      dtype == DType::bfloat16 && nearest && tile.shift > 0 && !plan.output_code_bytes;
  if (pairs && plan.scaling.divides() && is_uniform(k)) {
    return (blocks.zero_point ? round_uniform_pairs<true> : round_uniform_pairs<false>)(plan, tile,
                                                                                        blocks);
  }
  if (pairs && is_symmetric(k) && !plan.scaling.divides()) {
    const bool folds = plan.scaling.rule == Rule::power_of_two && k.cap.positive % (1 << 16) == 0 &&
                       Adder::fewest_dropped(k) >= 16;
    return folds ? fold_scales(plan, tile, after) : round_pairs(plan, tile, before, after);
  }
  if (plan.output_code_bytes) {
    return (plan.scaling.divides() ? encode<dtype, true> : encode<dtype, false>)(plan, tile,
                                                                                 before);
  }
  with_constant<Entry::multiply, Entry::shift>(entry_for(plan.scaling), [&](auto e) {
    with_constant<false, true>(tile.shift == 0, [&](auto c) {
      constexpr Entry entry = decltype(e)::value;
      constexpr bool columns = decltype(c)::value;
      if constexpr (entry != Entry::shift) {
        if (!nearest)
          return round_in_order<dtype, Mode::stochastic, entry, columns>(plan, tile, blocks);
      }
      round_in_order<dtype, Mode::nearest_even, entry, columns>(plan, tile, blocks);
    });
  });
}

template <DType dtype>
void find_maxima(const Tile& tile, Side side, char* maxima) {
  with_constant<Side::both, Side::below>(
      side, [&](auto known) { TileMaxima<dtype, decltype(known)::value>::find(tile, maxima); });
}

template <DType dtype>
constexpr TileLoops loops{find_maxima<dtype>, TileMaxima<dtype>::of_row, are_ordinary,
                          round_tile<dtype>, estimate_errors<dtype>};

bool serves(const Plan& plan) {
  const Rounding<uint64_t>& rounding = plan.rounding;
  if (plan.staged != DType::float32 || plan.input == DType::float64 || plan.input_code_bytes ||
      plan.element_table.exists() || rounding.shape != Shape::grid ||
      rounding.constants.ordinary >= C::infinity) {
    return false;
  }
  // To nearest, a guard changes nothing but quotients that are not finite.
  const bool adds = rounding.mode == Mode::nearest_even && Adder::serves(rounding);
  if (plan.trials.length && !Adder::serves(plan.nearest)) return false;
  if (plan.scaling.rule == Rule::minmax && !adds) return false;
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
