// One build's table of loops.
#include "cpu/build.h"

#define QFAST_QUOTE(name) #name
#define QFAST_NAME(name) QFAST_QUOTE(name)

namespace qfast::QFAST_ISA {

// Constant-initialized, so that loading the module runs none of this build's instructions.
extern const Kernels kernels;
constexpr Kernels kernels{QFAST_NAME(QFAST_ISA),
                          choose_round_loop,
                          choose_table_loop,
                          choose_enclose_loop,
                          choose_scale_loops,
                          choose_fused_loop,
                          choose_tile_loops,
                          encode_all,
                          decode_all,
                          to_float32,
                          from_float32,
                          philox_from,
                          philox_at,
                          sum_elements,
                          sum_panel,
                          fence};

}  // namespace qfast::QFAST_ISA
