// The largest magnitude of each block of a run. As patterns, NaN is above infinity, so the maximum
// also tells whether a block holds either.
#pragma once

#include "core/patterns.h"
#include "cpu/transfer.h"

namespace qfast::QFAST_ISA {

template <Side side, class V>
QFAST_INLINE V load_magnitudes(const char* src) {
  if constexpr (side == Side::above) return max(load<V>(src), V{});
  if constexpr (side == Side::below) return max(load<V>(src) ^ splat<V>(Working<V>::sign), V{});
  const V a = load<V>(src) & splat<V>(Working<V>::sign - 1);
  return side == Side::finite ? (less(a, splat<V>(Working<V>::infinity)) ? a : V{}) : a;
}

template <class V>
QFAST_INLINE void raise(char* maxima, V candidates) {
  store(maxima, max(load<V>(maxima), candidates));
}

// One block of any length.
template <Side side, class V>
QFAST_INLINE Word<V> maximum_of(const char* src, int64_t count) {
  using W = Word<V>;
  constexpr int lanes = Lanes<V>::count;
  int64_t i = 0;
  W largest = 0;
  if (count >= lanes) {
    V even{}, odd{};
    for (; i + 2 * lanes <= count; i += 2 * lanes) {
      prefetch<2 * sizeof(V)>(address_ahead(src + i * sizeof(W)));
      even = max(even, load_magnitudes<side, V>(src + i * sizeof(W)));
      odd = max(odd, load_magnitudes<side, V>(src + (i + lanes) * sizeof(W)));
    }
    W each[lanes];
    store(each, max(even, odd));
    for (const W word : each) largest = max(largest, word);
  }
  for (; i < count; ++i) largest = max(largest, load_magnitudes<side, W>(src + i * sizeof(W)));
  return largest;
}

// Of `count` vectors, from `vector(first)` on. Each takes lanes / count lanes of the result, which
// combine to what all of its own do. Folding pairs of vectors shares out the work of crossing
// lanes.
template <int count, class Vector, class Combine>
QFAST_INLINE auto fold(int first, Vector vector, Combine combine) {
  if constexpr (count == 1) {
    return vector(first);
  } else {
    return combine_pairs<count>(fold<count / 2>(first, vector, combine),
                                fold<count / 2>(first + count / 2, vector, combine), combine);
  }
}

// The same for maxima.
template <int count, class Vector>
QFAST_INLINE auto fold(int first, Vector vector) {
  return fold<count>(first, vector,
                     [](auto a, auto b) QFAST_INLINE_LAMBDA { return a > b ? a : b; });
}

// A block of whole vectors for each lane.
template <Side side, class V>
QFAST_INLINE V fold_blocks(const char* src, int64_t block_bytes) {
  return fold<Lanes<V>::count>(0, [=](int i) QFAST_INLINE_LAMBDA {
    const char* block = src + i * block_bytes;
    V largest = load_magnitudes<side, V>(block);
    for (int64_t at = sizeof(V); at < block_bytes; at += sizeof(V)) {
      largest = max(largest, load_magnitudes<side, V>(block + at));
    }
    return largest;
  });
}

template <Side side, class V>
void raise_side(const char* src, int64_t count, int64_t length, int64_t phase, char* maxima) {
  using W = Word<V>;
  constexpr int lanes = Lanes<V>::count;
  const auto in_vectors = [&](auto block_length, auto maxima_of) {
    for (; count >= lanes * block_length; count -= lanes * block_length) {
      raise(maxima, maxima_of());
      src += sizeof(V) * block_length;
      maxima += sizeof(V);
    }
  };
  if (length == 1) {
    in_vectors(1, [&] { return load_magnitudes<side, V>(src); });
  } else if constexpr (lane_bits<V> == 32 && side != Side::finite) {
    // The lengths of NVFP4 and MX are spelled out, so that their loops unroll.
    const auto folded = [&](auto n) {
      in_vectors(n, [&] { return fold_blocks<side, V>(src, n * sizeof(W)); });
    };
    if (phase == 0 && length <= count && length % lanes == 0) {
      if constexpr (side == Side::both) {
        if (length == 16) folded(std::integral_constant<int64_t, 16>{});
        if (length == 32) folded(std::integral_constant<int64_t, 32>{});
      }
      folded(length);
    }
  }
  for (; count > 0; phase = 0, maxima += sizeof(W)) {
    const int64_t part = length - phase < count ? length - phase : count;
    raise(maxima, maximum_of<side, V>(src, part));
    src += part * sizeof(W);
    count -= part;
  }
}

template <class V>
void raise_maxima(const char* src, int64_t count, int64_t length, int64_t phase, Side side,
                  char* maxima) {
  with_constant<Side::both, Side::finite>(side, [=](auto known) {
    raise_side<decltype(known)::value, V>(src, count, length, phase, maxima);
  });
}

}  // namespace qfast::QFAST_ISA
