#pragma once

#include "base/delta_rule.h"
#include "cuda/common.cuh"

namespace skv::cuda {

// Takes a prompt's `convolved` tokens through the state, and fills `out`. It keeps no copies of the state.
void delta_prefill(cudaStream_t stream, const DeltaRuleArguments& d);

}  // namespace skv::cuda
