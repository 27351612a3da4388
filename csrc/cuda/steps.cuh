// Every step of a plan, on one pack.
#pragma once

#include "core/codes.h"
#include "core/table.h"
#include "cuda/draws.cuh"
#include "cuda/groups.cuh"
#include "cuda/rounding.cuh"
#include "cuda/scales.cuh"

namespace qfast::gpu {

QFAST_CALLED uint64_t code_of(uint64_t x, const Coding& coding) {
  return with_constant<Family::floating, Family::posit>(
      coding.family, [&](auto family) { return encode<decltype(family)::value>(x, coding); });
}

QFAST_CALLED uint64_t value_of(uint64_t code, const Coding& coding, const Table& table) {
  return with_constant<Family::floating, Family::table>(coding.family, [&](auto family) {
    return decode<decltype(family)::value>(code, coding, table);
  });
}

QFAST_CALLED uint64_t drawn_index(uint64_t index, uint64_t x, uint32_t word, const Table& table,
                                  const Rounding<uint64_t>& rounding) {
  return with_constant<Mode::stochastic, Mode::stochastic_c>(rounding.mode, [&](auto mode) {
    return draw_index<decltype(mode)::value>(index, x, noise_lane<uint64_t>(word), table,
                                             rounding.constants);
  });
}

template <class V>
class Steps {
 public:
  using Values = Pack<V, pack_size>;

  Steps(const Job& job, const Offsets& stride)
      : src_(job.src),
        dst_(job.dst),
        stride_(stride),
        input_(job.plan.input),
        output_(job.plan.output),
        input_code_bytes_(static_cast<int>(job.plan.input_code_bytes)),
        output_code_bytes_(static_cast<int>(job.plan.output_code_bytes)),
        stores_(job.plan.stores),
        accepted_(job.accepted),
        zero_point_(job.scales.zero_point),
        random_{job.noise, job.key, 32 - static_cast<int>(job.plan.random_bits)},
        rounding_(broadcast<V>(job.plan.rounding)),
        storing_(broadcast<V>(job.plan.storing)),
        shifted_(broadcast<V>(job.plan.shifted)),
        scaling_(job.plan.scaling),
        coding_(job.plan.coding),
        table_(job.plan.element_table.in(job.table)) {}

  QFAST_DEVICE Values read_pack(const Place& place) const {
    const Span<const char> span{src_ + place.at.src, stride_.src, place.count};
    if constexpr (wide) {
      if (input_code_bytes_) {
        const Values codes = with_unsigned(input_code_bytes_, [&](auto zero) {
          return each(read<decltype(zero), pack_size>(span),
                      [](auto code, int) { return V{code}; });
        });
        return each(codes, [&](V code, int j) {
          return noting_refusal(value_of(code, coding_, table_), j < place.count);
        });
      }
    }
    return read_values<V>(input_, span);
  }

  // The entries of one of the job's arrays of scales, for a pack.
  template <int blocks>
  QFAST_DEVICE Pack<V, blocks> read_scales(const char* array, int64_t first, int count) const {
    return read_each<V, blocks>(
        {array + first * sizeof(V), stride_.scale * static_cast<int64_t>(sizeof(V)), count});
  }

  template <int blocks>
  QFAST_DEVICE void finish_pack(Values x, const Place& place, const Pack<V, blocks>& before,
                                const Pack<V, blocks>& after) const {
    // Codes that are being read need no dividing, and those being written no multiplying.
    const bool scaled = scaling_.rule != Rule::none;
    const bool divides = scaled && !(wide && input_code_bytes_);
    const bool multiplies = scaled && !(wide && output_code_bytes_);
    if (divides) scale_down(x, before, scaling_);
    // A rule's own zero point is added before the rounding, and a given one after it.
    const bool own = scaling_.rule == Rule::minmax;
    if (divides && own) {
      const auto zero = read_scales<blocks>(zero_point_, place.at.scale, place.count);
      const ScaleArithmetic<V> w{scaling_.single != 0};
      x = each(x, [&](V q, int j) { return w.add(q, zero.at[j % blocks]); });
    }
    round_elements(x, place);
    if (zero_point_) {
      const auto zero = read_scales<blocks>(zero_point_, place.at.scale, place.count);
      const auto shift = [&](int direction) {
        x = each(x, [&](V q, int j) {
          return bit_cast<V>(as_real(q) + direction * as_real(zero.at[j % blocks]));
        });
      };
      if (divides && !own) {
        shift(1);
        round_pack<Mode::nearest_even, Mode::to_odd>(x, {}, shifted_);
      }
      if (multiplies) shift(-1);
    }
    if (multiplies) scale_up(x, after, scaling_);
    if (stores_) round_pack<Mode::nearest_even, Mode::nearest_even>(x, {}, storing_);
    write_pack(x, place);
  }

 private:
  static constexpr bool wide = sizeof(V) == 8;  // only these lanes see codes, or draw in a table

  QFAST_DEVICE void round_elements(Values& x, const Place& place) const {
    const bool stochastic = is_stochastic(rounding_.mode);
    Pack<uint32_t, pack_size> words{};
    if (stochastic)
      words = words_for<pack_size>(random_, place.at.noise, stride_.noise, place.count);
    if (table_.levels < 0) {
      return round_pack<Mode::nearest_even, Mode::stochastic_c>(x, words, rounding_);
    }
    Values index{};
    for (int level = 0; level < table_.levels; ++level) {
      index = each(index, [&](V i, int j) { return descend(i, ordered(x.at[j]), table_, level); });
    }
    if constexpr (wide) {
      if (stochastic) {
        index = each(index, [&](V i, int j) {
          return drawn_index(i, x.at[j], words.at[j], table_, rounding_);
        });
      }
    }
    x = each(x, [&](V v, int j) { return table_value(index.at[j], v, table_); });
  }

  QFAST_DEVICE void write_pack(const Values& x, const Place& place) const {
    const Span<char> span{dst_ + place.at.dst, stride_.dst, place.count};
    if constexpr (wide) {
      if (output_code_bytes_) {
        const Values codes = each(x, [&](V v, int j) {
          const V code = noting_refusal(code_of(v, coding_), j < place.count);
          return code == refused ? 0 : code;
        });
        return with_unsigned(output_code_bytes_, [&](auto zero) {
          write(span, each(codes, [](V code, int) { return static_cast<decltype(zero)>(code); }));
        });
      }
    }
    with_constant<DType::float16, working_dtype<V>>(output_, [&](auto dtype) {
      write(span, each(x, [](V v, int) { return from_working<decltype(dtype)::value>(v); }));
    });
  }

  // Threads may race here, but all write the same value.
  QFAST_DEVICE V noting_refusal(V word, bool counts) const {
    if (word == refused && counts) *accepted_ = false;
    return word;
  }

  const char* src_;
  char* dst_;
  Offsets stride_;  // along a pack
  DType input_, output_;
  int input_code_bytes_, output_code_bytes_;
  bool stores_;
  bool* accepted_;
  const char* zero_point_;
  Randomness random_;
  Rounding<V> rounding_, storing_, shifted_;
  Scaling scaling_;
  Coding coding_;
  Table table_;
};

}  // namespace qfast::gpu
