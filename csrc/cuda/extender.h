// The GPU's side of an extend step: several tokens of one sequence over one selection (select/pooled.h).
//
// It is a decode step's exchange with the CPU, and shares its kernels up to the fetch. Then all the queries attend all
// the fetched rows on the tensor cores. Its mailbox has [tokens][2 * kv_heads][head_dim] keys and values, and no
// answer.
#pragma once

#include "cuda/decoder.h"

namespace skv::cuda {

// In both, `config` has a batch of one, and `size` is the most tokens, a multiple of kPassTokens.
int64_t extend_workspace_bytes(const DecoderConfig& config, int size);

// Only the first `tokens` rows of the tensors are read and written. If `real` is not null, it is read when the step
// runs, and the rows from there on are padding, whose output is zero.
void extend_step(Stream stream, const DecoderConfig& config, int size, const StepArguments& arguments, int tokens,
                 const int32_t* real);

}  // namespace skv::cuda
