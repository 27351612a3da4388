// A way into a large table that needs no search. A float32 goes to a bucket by its leading bits,
// and buckets are so narrow that each holds one threshold at most.
#pragma once

#include "call/plan.h"

namespace qfast {

// A result that is no value. Its bucket, or the next, holds several thresholds.
constexpr uint32_t crowded = ~uint32_t{0};

// Gives the plan's table its `Buckets`, unless searching is as quick.
void add_buckets(Program& plan);

}  // namespace qfast
