#include "cpu/buckets.h"

#include <algorithm>
#include <tuple>

#include "cpu/system.h"

#define QFAST_ISA scalar
#include "core/table.h"

namespace qfast {
namespace {

using namespace scalar;
using C = Working<uint32_t>;

// The vector builds keep smaller tables in registers.
constexpr int fewest_levels = 5;

// Thresholds in ascending order, without the padding.
std::vector<int32_t> thresholds_of(const Table& table) {
  std::vector<int32_t> sorted((size_t{1} << table.levels) - 1);
  for (size_t width = 1, step = sorted.size() + 1; step > 1; width *= 2, step /= 2) {
    for (size_t i = 0; i < width; ++i) {
      sorted[i * step + step / 2 - 1] = load<int32_t>(table.thresholds + 4 * (width + i));
    }
  }
  sorted.erase(std::find(sorted.begin(), sorted.end(), INT32_MAX), sorted.end());
  return sorted;
}

uint32_t magnitude_of(int32_t key) { return ordered<uint32_t>(key) & (C::sign - 1); }

struct Choice {
  Buckets buckets;
  int64_t collisions;  // neighbouring thresholds that share a bucket

  bool operator<(const Choice& other) const {
    return std::tie(collisions, buckets.last) < std::tie(other.collisions, other.buckets.last);
  }
};

// The widest buckets that keep these thresholds apart, or the narrowest that there is room for.
Choice choose_shift(const std::vector<int32_t>& keys, uint32_t offset) {
  // Neighbours have buckets of their own if they differ in a bit that is not shifted out.
  std::vector<uint32_t> differences;
  uint32_t previous = 0, furthest = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    const uint32_t place = place_of(magnitude_of(keys[i]), offset);
    if (i > 0 && (keys[i] < 0) == (keys[i - 1] < 0)) differences.push_back(place ^ previous);
    previous = place, furthest = std::max(furthest, place);
  }
  const uint32_t least = *std::min_element(differences.begin(), differences.end());
  const size_t room = 4 * keys.size() + 4096;  // for each sign
  uint32_t shift = 0;
  while (least >> shift > 1 || furthest >> shift >= room) ++shift;
  const auto collide = [=](uint32_t difference) { return difference >> shift == 0; };
  return {{nullptr, offset, shift, (furthest >> shift) + 1},
          std::count_if(differences.begin(), differences.end(), collide)};
}

Choice choose(std::vector<int32_t> keys) {
  // Those between the finite values and an infinity go to the buckets at the ends.
  const auto at_infinity = [](int32_t key) { return magnitude_of(key) >= C::infinity - 1; };
  keys.erase(std::remove_if(keys.begin(), keys.end(), at_infinity), keys.end());
  keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
  Choice best{{}, INT64_MAX};
  if (keys.size() < 3) return best;
  // Offsets from the largest threshold's binade down, one binade apart at first.
  const uint32_t largest = std::max(magnitude_of(keys.front()), magnitude_of(keys.back()));
  for (int64_t field = largest >> C::man_bits, tried = 0; field > 0; field -= 1 + tried++ / 2) {
    best = std::min(best, choose_shift(keys, static_cast<uint32_t>(field) << C::man_bits));
  }
  return best;
}

}  // namespace

void add_buckets(Program& plan) {
  Table& table = plan.table;
  if (plan.staged != DType::float32 || table.levels < fewest_levels || plan.input_code_bytes)
    return;
  const DefaultFloatingPoint guard(true);
  const std::vector<int32_t> keys = thresholds_of(table);
  if (!std::is_sorted(keys.begin(), keys.end())) return;
  const auto [buckets, collisions] = choose(keys);
  if (collisions > static_cast<int64_t>(keys.size() / 32)) return;

  const int64_t side = buckets.last + 1;
  const auto bucket = [&, &b = buckets](size_t i) {
    return as_signed(bucket_of(ordered<uint32_t>(keys[i]), b));
  };
  // One more holds the result above the last threshold.
  for (int64_t at = -side, below = 0; at <= side; ++at) {
    size_t end = below;
    while (end < keys.size() && bucket(end) == at) ++end;
    const bool empty = end == static_cast<size_t>(below);
    const bool several = !empty && keys[below] != keys[end - 1];
    plan.buckets.push_back({several ? crowded : load<uint32_t>(table.results + 4 * below),
                            empty || several ? UINT32_MAX : keys[below] ^ 0x80000000});
    below = end;
  }
  table.buckets = buckets;
  table.buckets.middle = plan.buckets.data() + side;
}

}  // namespace qfast
