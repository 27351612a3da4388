// The kernels for the commonest calls: contiguous, with one dtype, to nearest even or stochastic,
// on a grid, and with any scales along the run.
//
// A GPU has time for so few instructions an element that the other kernels' choices cost bandwidth.
// These make them when they are compiled, and test each vector's amax once in place of all the
// steps that only rare values need.
#include <cfloat>

#include "core/squared_error.h"
#include "cuda/by_addition.cuh"
#include "cuda/draws.cuh"
#include "cuda/kernels.h"
#include "cuda/scales.cuh"

namespace qfast::gpu {
namespace {

using V = uint32_t;

enum class Method : uint64_t { adds, draws, adds_pairs };

// Where factors come from, and what the first of them does. A search's multiply, and minmax's
// divide.
enum class Scaled : uint64_t { no, blocks_multiply, search, blocks_divide, minmax, arrays_divide };

constexpr bool divides(Scaled scaled) { return scaled >= Scaled::blocks_divide; }

// A thread's vectors hold this many elements, and a warp's vectors are side by side.
constexpr int per_thread = 16;

template <DType dtype>
constexpr int depth_of = per_thread / in_vector<dtype>;

float power_of_two(int field) { return as_real(static_cast<V>(field) << Binary32::man_bits); }

// The values that need none of the steps for infinity, NaN, overflow or underflow.
class Ordinary {
 public:
  explicit Ordinary(const Plan& plan) {
    const Constants<uint64_t>& k = plan.rounding.constants;
    amax_ = std::min(static_cast<V>(k.ordinary), bit_cast<V>(0x1p126f));
    // Less a zero point, an element may be as large as its whole range.
    const bool shifts = plan.scaling.rule == Rule::minmax;
    cap_ = as_real(static_cast<V>(shifts ? plan.scaling.element_max : Singles::furthest(k)));
    smallest_ = as_real(static_cast<V>(k.smallest));
    const uint64_t stored =
        plan.stores ? plan.storing.constants.cap.positive : Binary32::infinity - 1;
    product_ = as_real(static_cast<V>(std::min(plan.scaling.largest, stored)));
    // No mode can tell a quotient 2^34 times below the smallest value from zero. For any above
    // that, a divisor of 2^-64 over the smallest value keeps remainders clear of underflow.
    const int field = 2 * Binary32::bias - 64 - static_cast<int>(k.smallest >> Binary32::man_bits);
    least_divisor_ = power_of_two(std::max(field, 1));
  }

  QFAST_DEVICE bool has_amax(V amax) const { return amax <= amax_; }

  QFAST_DEVICE bool has_divisor(float divisor) const {
    return (divisor >= least_divisor_) & (divisor <= 0x1p126f);
  }

  // Rounding at most doubles a magnitude, unless it lifts it to the smallest value.
  QFAST_DEVICE bool has_products(float amax, float after) const {
    return fminf(__fmaf_rn(amax, 2, smallest_), cap_) * after <= product_;
  }

 private:
  V amax_;
  float cap_, smallest_, product_, least_divisor_;
};

struct Lean {
  const char* src;
  char* dst;
  uint32_t vectors;
  uint32_t in_block;  // vectors that share a scale
  int64_t scale_stride;
  Scales scales;
  Ordinary ordinary;
  ByAddition<V> add;
  PairsByAddition add_pairs;
  DrawByAddition draw;
  Randomness random;
  Chooser<V> chooser;
  bool stores;
  Rounding<V> rounding, storing;
  SquaredError<V> error;
  int trials;
  const uint64_t* multipliers;
};

// The correctly rounded quotient, for an ordinary divisor, from a reciprocal that a vector shares.
// The first correction leaves it within a last place, and from there the second is exact
// (Markstein).
QFAST_DEVICE float quotient(float x, float divisor, float reciprocal) {
  float q = x * reciprocal;
  QFAST_UNROLL
  for (int i = 0; i < 2; ++i) q = __fmaf_rn(__fmaf_rn(-q, divisor, x), reciprocal, q);
  return copysignf(q, x);
}

// Right for every input. It is called and not inlined, so that it costs the usual path nothing.
template <DType dtype, Mode mode, bool scaled, class... ZeroPoint>
QFAST_CALLED void round_one_by_one(const Lean& job, uint32_t vector, Factors<V> factors,
                                   ZeroPoint... zero_point) {
  const int64_t first = int64_t{vector} * in_vector<dtype>;
  QFAST_ROLLED
  for (int64_t i = first; i < first + in_vector<dtype>; ++i) {
    Pack<V, 1> x{to_working<V, dtype>(reinterpret_cast<const Bits<dtype>*>(job.src)[i])};
    const uint32_t word =
        is_stochastic(mode) ? word_at(job.random.current_key(), job.random.noise.offset + i) : 0;
    if (scaled) scale_down(x, Pack<V, 1>{factors.before}, job.chooser.scaling);
    V& value = x.at[0];
    ((value = bit_cast<V>(as_real(value) + zero_point)), ...);
    value = round_lanes<Shape::grid, mode, Path::slow>(value, word, job.rounding);
    ((value = bit_cast<V>(as_real(value) - zero_point)), ...);
    if (scaled) scale_up(x, Pack<V, 1>{factors.after}, job.chooser.scaling);
    if (scaled && dtype != DType::float32 && job.stores) {
      value = round_lanes<Shape::grid, Mode::nearest_even, Path::slow>(value, V{}, job.storing);
    }
    reinterpret_cast<Bits<dtype>*>(job.dst)[i] = from_working<dtype>(value);
  }
}

// The largest `magnitudes` of each vector, or of its block if `group` neighbouring threads hold
// one.
template <DType dtype, uint32_t magnitudes(const Words&), int depth>
QFAST_DEVICE Pack<V, depth> maxima_of(const Pack<Words, depth>& x, uint32_t group) {
  const auto largest = each(x, [](const Words& words, int) { return magnitudes(words); });
  // Two 16-bit maxima go through the shuffles as one pair.
  auto amax = each(Pack<V, depth / in_word<dtype>>{}, [&](V, int k) {
    if constexpr (dtype == DType::float32) {
      return largest.at[k];
    } else {
      const V a = largest.at[2 * k], b = largest.at[2 * k + 1];
      return larger_magnitudes<dtype>(low_halves(a, b), high_halves(a, b));
    }
  });
  QFAST_ROLLED
  for (uint32_t distance = 1; distance < group; distance *= 2) {
    amax = each(amax, [&](V a, int) {
      return larger_magnitudes<dtype>(a, __shfl_xor_sync(~0u, a, distance));
    });
  }
  return values_in<dtype>(amax);
}

// A block spans at least `depth` threads, which hold parts of the same `depth` blocks. So each
// chooses the factors of one, its own, and hands them to the others.
template <int depth>
QFAST_DEVICE V own_of(const Pack<V, depth>& blocks) {
  V own = blocks.at[0];
  QFAST_UNROLL
  for (unsigned k = 1; k < depth; ++k) {
    const V other = eagerly(blocks.at[k]);  // or nvcc would index the array, in local memory
    own = threadIdx.x % depth == k ? other : own;
  }
  return own;
}

template <int depth>
QFAST_DEVICE Pack<Factors<V>, depth> handed_out(Factors<V> own) {
  return each(Pack<V, depth>{}, [&](V, int k) {
    return Factors<V>{__shfl_sync(~0u, own.before, k, depth),
                      __shfl_sync(~0u, own.after, k, depth)};
  });
}

// What a thread knows of the blocks that its vectors lie in.
template <int depth>
struct Blocks {
  Pack<V, depth> amax;
  Pack<Factors<V>, depth> factors;
  Pack<float, depth> zero_points;
};

template <bool dividing>
QFAST_DEVICE Factors<V> by_amax(const Chooser<V>& chooser, V amax) {
  const auto by = [&](const ScaleRule<V>& rule) { return chooser.choose(rule, amax, 0, false); };
  if (dividing) return by(chooser.known(Rule::absmax));
  if (chooser.scaling.rule == Rule::power_of_two) return by(chooser.known(Rule::power_of_two));
  if (chooser.scaling.rule != Rule::two_level || chooser.is_given) return by(chooser.rule());
  return by(chooser.known(Rule::two_level, *chooser.of_tensor));
}

// Elements saturate, so `add` is right for all but NaN, here and in a search. Only a block that is
// not finite has that, and its choice does not matter.
template <DType dtype, int depth>
QFAST_DEVICE Blocks<depth> by_minmax(const Lean& job, const Pack<Words, depth>& x) {
  const auto above = maxima_of<dtype, furthest_above<dtype>>(x, job.in_block);
  const auto below = maxima_of<dtype, furthest_below<dtype>>(x, job.in_block);
  const V own_above = own_of(above), own_below = own_of(below), own = max(own_above, own_below);
  const ScaleRule<V> rule = job.chooser.known(Rule::minmax);
  const V scale = job.chooser.scale_for(rule, rule.span(own_above, own_below));
  const V zero_point = job.add(rule.unrounded_zero_point(own, own_below, scale));
  return {each(above, [&](V a, int k) { return max(a, below.at[k]); }),
          handed_out<depth>(rule.factors(own, scale)),
          each(above, [&](V, int k) { return as_real(__shfl_sync(~0u, zero_point, k, depth)); })};
}

template <DType dtype, int depth>
QFAST_DEVICE Pack<Factors<V>, depth> by_search(const Lean& job, const Pack<Words, depth>& x,
                                               const Pack<V, depth>& amax) {
  const ScaleRule<V> rule = job.chooser.rule();
  const V own = job.chooser.seen(rule, own_of(amax));
  Pack<Factors<V>, depth> best{};
  Pack<uint64_t, depth> least{};
  QFAST_ROLLED
  for (int trial = 0; trial < job.trials; ++trial) {
    const V scale = job.chooser.scale_for(rule, own, static_cast<V>(job.multipliers[trial]));
    const auto factors = handed_out<depth>(rule.factors(own, scale));
    auto sums = each(x, [&](const Words& words, int k) {
      const float before = as_real(factors.at[k].before), after = as_real(factors.at[k].after);
      const V factor = job.error.factor(amax.at[k]);
      const auto values = values_in<dtype>(words);
      uint64_t sum = 0;
      QFAST_UNROLL
      for (const V v : values.at) {
        // A result is zero or has its input's sign, so magnitudes give the same error.
        const float q = as_real(job.add(bit_cast<V>(as_real(v) * before)));
        const V a = bit_cast<V>(fabsf(as_real(v))),
                y = bit_cast<V>(fminf(fabsf(q) * after, FLT_MAX));
        const double relative = as_real(job.error.relative_to_held(a, y, factor));
        sum += bit_cast<uint64_t>(job.error.counted(relative));
      }
      return sum;
    });
    QFAST_ROLLED
    for (uint32_t distance = 1; distance < job.in_block; distance *= 2) {
      sums = each(sums, [&](uint64_t a, int) { return a + __shfl_xor_sync(~0u, a, distance); });
    }
    QFAST_UNROLL
    for (int k = 0; k < depth; ++k) {
      if (trial == 0 || job.error.is_less(sums.at[k], least.at[k])) {
        best.at[k] = factors.at[k], least.at[k] = sums.at[k];
      }
    }
  }
  return best;
}

QFAST_DEVICE Factors<V> given_factors(const Lean& job, uint32_t vector) {
  const int64_t at = min_unsigned(vector, job.vectors - 1) / job.in_block * job.scale_stride;
  return {reinterpret_cast<const V*>(job.scales.before)[at],
          reinterpret_cast<const V*>(job.scales.after)[at]};
}

template <DType dtype, Scaled scaled, int depth>
QFAST_DEVICE Blocks<depth> blocks_of(const Lean& job, const Pack<Words, depth>& x, uint32_t first) {
  if (scaled == Scaled::minmax) return by_minmax<dtype>(job, x);
  constexpr bool finds_scales = scaled != Scaled::no && scaled != Scaled::arrays_divide;
  const auto amax = maxima_of<dtype, largest_magnitudes<dtype>>(x, finds_scales ? job.in_block : 1);
  Pack<Factors<V>, depth> factors{};
  if constexpr (scaled == Scaled::search) {
    factors = by_search<dtype>(job, x, amax);
  } else if constexpr (finds_scales) {
    factors = handed_out<depth>(by_amax<divides(scaled)>(job.chooser, own_of(amax)));
  } else if constexpr (scaled == Scaled::arrays_divide) {
    factors = each(amax, [&](V, int k) { return given_factors(job, first + k * threads); });
  }
  return {amax, factors, {}};
}

// With a power of two for a scale, both products are as exact in bfloat16 as they need to be: a
// quotient that underflows becomes zero anyway, and the second is rounded as it would be stored.
template <bool scaled>
QFAST_DEVICE Words round_pairs(const Lean& job, const Words& x, Factors<V> f) {
  const auto before = as_pair(high_halves(f.before, f.before));
  const auto after = as_pair(high_halves(f.after, f.after));
  return each(x, [&](uint32_t word, int) {
    const auto q = job.add_pairs(scaled ? __hmul2_rn(as_pair(word), before) : as_pair(word));
    return bit_cast<uint32_t>(scaled ? __hmul2_rn(q, after) : q);
  });
}

template <DType dtype, Method method, Scaled scaled>
__global__ __launch_bounds__(threads, scaled == Scaled::search
                                          ? 3
                                          : 4) void lean_kernel(const Lean __grid_constant__ job) {
  constexpr int n = in_vector<dtype>, depth = depth_of<dtype>;
  constexpr bool shifts = scaled == Scaled::minmax;
  constexpr Mode mode = method == Method::draws ? Mode::stochastic : Mode::nearest_even;
  const uint32_t first = blockIdx.x * (threads * depth) + threadIdx.x;

  const auto x = each(Pack<Words, depth>{}, [&](const Words&, int k) {
    return read_words(job.src, first + k * threads, job.vectors);
  });
  const Blocks<depth> blocks = blocks_of<dtype, scaled>(job, x, first);
  const auto& factors = blocks.factors;
  const uint64_t key = is_stochastic(mode) ? job.random.current_key() : 0;

  unsigned unusual = 0;  // a bit for each vector
  QFAST_UNROLL
  for (int k = 0; k < depth; ++k) {
    const uint32_t vector = first + k * threads;
    const float before = as_real(factors.at[k].before), after = as_real(factors.at[k].after);
    const float zero_point = blocks.zero_points.at[k];
    const float reciprocal = divides(scaled) ? 1 / before : 0;
    const auto down = [&](V v) {
      if (scaled == Scaled::no) return v;
      return bit_cast<V>(divides(scaled) ? quotient(as_real(v), before, reciprocal)
                                         : as_real(v) * before);
    };
    const V top = down(blocks.amax.at[k]);
    bool ordinary = job.ordinary.has_amax(top);
    if (scaled != Scaled::no) ordinary &= job.ordinary.has_products(as_real(top), after);
    if (divides(scaled)) ordinary &= job.ordinary.has_divisor(before);

    Words y;
    if constexpr (method == Method::adds_pairs) {
      y = round_pairs<scaled != Scaled::no>(job, x.at[k], factors.at[k]);
    } else {
      Pack<uint32_t, n> drawn{};
      if constexpr (method == Method::draws) {
        // The offset is a multiple of four, which spares the words any shuffling.
        drawn = consecutive_words<n>(
            key, (job.random.noise.offset / 4 + uint64_t{vector} * (n / 4)) * 4);
      }
      y = words_of<dtype>(each(values_in<dtype>(x.at[k]), [&](V v, int j) {
        const V t = shifts ? bit_cast<V>(as_real(down(v)) + zero_point) : down(v);
        const float q = as_real(method == Method::draws ? job.draw(t, drawn.at[j]) : job.add(t));
        return bit_cast<V>(scaled == Scaled::no ? q : (shifts ? q - zero_point : q) * after);
      }));
    }
    if (ordinary & (vector < job.vectors))
      write_vectors(job.dst + size_t{vector} * vector_bytes, y);
    unusual |= unsigned{!ordinary} << k;
  }

  if (QFAST_RARELY(unusual)) {
    QFAST_UNROLL
    for (int k = 0; k < depth; ++k) {
      const uint32_t vector = first + k * threads;
      if (!(unusual >> k & 1) || vector >= job.vectors) continue;
      if constexpr (shifts) {
        round_one_by_one<dtype, mode, true>(job, vector, factors.at[k], blocks.zero_points.at[k]);
      } else {
        round_one_by_one<dtype, mode, scaled != Scaled::no>(job, vector, factors.at[k]);
      }
    }
  }
}

Scaled scaled_of(const Job& job) {
  const Scaling& scaling = job.plan.scaling;
  return scaling.rule == Rule::none     ? Scaled::no
         : job.blocks == 0              ? Scaled::arrays_divide
         : job.plan.trials.length > 0   ? Scaled::search
         : scaling.rule == Rule::minmax ? Scaled::minmax
         : scaling.divides()            ? Scaled::blocks_divide
                                        : Scaled::blocks_multiply;
}

bool suits_plan(const Program& plan) {
  const Rounding<uint64_t>& rounding = plan.rounding;
  const bool plain = !plan.has_table() && !plan.input_code_bytes && !plan.output_code_bytes &&
                     plan.input == plan.output && plan.input != DType::float64 &&
                     plan.staged != DType::float64;
  const bool has_ordinary_values = static_cast<int64_t>(rounding.constants.ordinary) > 0;
  return plain && (plan.scaling.rule != Rule::none || !plan.stores) &&
         (rounding.mode == Mode::nearest_even || rounding.mode == Mode::stochastic) &&
         rounding.shape == Shape::grid && has_ordinary_values && ByAddition<V>::serves(rounding);
}

bool suits_operands(const Job& job) {
  const Dim& run = job.layout[0];
  const int64_t bytes = bytes_of(job.plan.input);
  if (!is_whole_vectors(job.layout, job.src, &Offsets::src, bytes) ||
      !is_whole_vectors(job.layout, job.dst, &Offsets::dst, bytes)) {
    return false;
  }
  const bool whole_counters = !job.noise.data && run.stride.noise == 1 && job.noise.offset % 4 == 0;
  if (is_stochastic(job.plan.rounding.mode) && !whole_counters) return false;
  if (job.plan.scaling.rule == Rule::none) return true;
  if (job.scales.zero_point) return false;
  if (job.blocks == 0) return job.plan.scaling.divides() && run.block * bytes % vector_bytes == 0;
  // A trial has no steps for a rare divisor, or for a factor that is infinite.
  const Scaling& scaling = job.plan.scaling;
  if (job.plan.trials.length > 0 && (scaling.divides() || scaling.guarded)) return false;
  const bool within_a_warp = run.block >= per_thread && run.block * bytes <= warp * vector_bytes;
  return within_a_warp && (run.block & (run.block - 1)) == 0 && run.size % run.block == 0 &&
         !job.block_scales;
}

template <DType dtype>
auto* kernel_for(const Job& job) {
  const Scaling& scaling = job.plan.scaling;
  const Rounding<uint64_t>& rounding = job.plan.rounding;
  return with_constant<Scaled::no, Scaled::arrays_divide>(scaled_of(job), [&](auto s) {
    constexpr Scaled constant = decltype(s)::value;
    if (is_stochastic(rounding.mode)) return lean_kernel<dtype, Method::draws, constant>;
    if constexpr (dtype == DType::bfloat16 && constant <= Scaled::blocks_multiply) {
      const bool exact = scaling.rule == Rule::none || scaling.rule == Rule::power_of_two;
      if (exact && PairsByAddition::serves(rounding.constants)) {
        return lean_kernel<dtype, Method::adds_pairs, constant>;
      }
    }
    return lean_kernel<dtype, Method::adds, constant>;
  });
}

}  // namespace

bool is_lean(const Job& job) { return suits_plan(job.plan) && suits_operands(job); }

void round_lean(const Job& job, const char* tensor_amax) {
  const Program& plan = job.plan;
  const Constants<uint64_t>& k = plan.rounding.constants;
  const Dim& run = job.layout[0];
  const int64_t n = vector_bytes / bytes_of(plan.input);
  const Lean lean{job.src,
                  job.dst,
                  static_cast<uint32_t>(run.size / n),
                  static_cast<uint32_t>(run.block / n),
                  run.stride.scale,
                  job.scales,
                  Ordinary(plan),
                  ByAddition<V>(k),
                  PairsByAddition(k),
                  DrawByAddition(k),
                  {job.noise, job.key, 0},
                  Chooser<V>(job, tensor_amax),
                  plan.stores != 0,
                  broadcast<V>(plan.rounding),
                  broadcast<V>(plan.storing),
                  SquaredError<V>(plan.trials, run.block),
                  static_cast<int>(plan.trials.length),
                  reinterpret_cast<const uint64_t*>(job.table)};
  with_constant<DType::float16, DType::float32>(plan.input, [&](auto dtype) {
    const int64_t blocks = ceil_div(run.size, threads * per_thread);
    launch(kernel_for<decltype(dtype)::value>(job), blocks * threads, lean, job.stream);
  });
}

}  // namespace qfast::gpu
