#include "cpu/packing.h"

#include <mutex>

#include "cpu/bits.h"
#include "cpu/block_arrays.h"
#include "cpu/tiling.h"

namespace qfast {
namespace {

// Returns false unless every scale is a bfloat16.
bool encode_scales(const char* __restrict scales, int64_t count, const uint8_t* __restrict codes,
                   uint8_t* __restrict dst) {
  uint32_t all = 0;
  for (int64_t i = 0; i < count; ++i) {
    uint32_t scale;
    std::memcpy(&scale, scales + 4 * i, 4);
    all |= scale;
    dst[i] = codes[scale >> 16 & 0x7FFF];
  }
  return all % (1 << 16) == 0;
}

}  // namespace

bool pack_blocks(const Kernels& kernels, const Program& plan, const Packing& p) {
  const TileLoops* loops = kernels.tile_loops(plan);
  const int shift = Tiling::shift_for(p.length);
  if (!loops || !plan.output_code_bytes || shift < 0 || p.count % tile_granule != 0 || !p.src ||
      plan.trials.length) {
    return false;
  }
  const int64_t bytes = plan.input_bytes(), bits = plan.coding.bits;
  const int64_t panels = (p.count + panel_elements - 1) / panel_elements;
  const auto for_panels = [&](auto body) {
    parallel_for(panels, parallel_grain / panel_elements, [&](int64_t first, int64_t last) {
      body(first * panel_elements, std::min(last * panel_elements, p.count));
    });
  };

  // If it is not finite, neither is some block's.
  uint32_t tensor_amax = 0;
  if (plan.has_tensor_scale()) {
    std::mutex merging;
    for_panels([&](int64_t begin, int64_t end) {
      const uint32_t own = loops->maximum(p.src + begin * bytes, end - begin);
      const std::lock_guard<std::mutex> lock(merging);
      tensor_amax = std::max(tensor_amax, own);
    });
  }

  advise_huge_pages(reinterpret_cast<char*>(p.data), p.count * bits / 8);
  std::atomic<bool> ordinary{true};
  for_panels([&](int64_t begin, int64_t end) {
    const DefaultFloatingPoint guard(true);
    BlockArrays room(kernels, plan, panel_elements >> shift);
    const BlockScales arrays = room.arrays();
    alignas(64) char codes[panel_elements];
    for (int64_t at = begin; at < end; at += panel_elements) {
      const int64_t count = std::min(panel_elements, end - at), blocks = count >> shift;
      const Tile tile{p.src + at * bytes,    codes, count, shift, 1, 0, 0, nullptr, false,
                      panel_elements * bytes};
      loops->find_maxima(tile, Side::both, arrays.amax);
      const uint64_t tensor_scale = room.choose({tensor_amax, 0});
      if (!loops->are_ordinary(plan, arrays, blocks) ||
          !encode_scales(arrays.scale, blocks, p.scale_codes, p.scales + (at >> shift))) {
        ordinary = false;
        return;
      }
      if (at == 0 && plan.has_tensor_scale()) std::memcpy(p.tensor_scale, &tensor_scale, 4);
      loops->round(plan, tile, arrays);
      pack_bits(codes, 1, bits, count, p.data + at * bits / 8);
    }
  });
  return ordinary;
}

}  // namespace qfast
