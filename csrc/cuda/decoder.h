// The GPU's side of a decode step. See python/sparse_kv/gpu/decoder.py for the whole exchange.
#pragma once

#include "base/layout.h"
#include "base/mailbox.h"
#include "base/selection_params.h"
#include "cuda/scratch.h"
#include "cuda/sequence_state.h"
#include "cuda/tensor.h"

namespace skv::cuda {

// The buffers in mapped host memory through which a step's data passes. All but the doorbell are per sequence first.
struct Mailbox {
  Doorbell* doorbell;
  StepInfo* infos;
  float* token;  // [q_heads + 2 * kv_heads][head_dim]
  const float *out, *lse;
  int32_t* candidates;        // [rankings][max_candidates]
  const uint8_t* new_sketch;  // [kv_heads][bytes]
};

// The sizes and buffers that are fixed for the life of a decoder.
struct DecoderConfig {
  Layout layout;
  int unit, batch, rankings;
  int recent;          // rows in each ring buffer of recent rows
  int max_candidates;  // per ranking, that the mailbox holds; 0 if the GPU does not scan
  Mailbox mailbox;
};

// The arguments of one layer's decode step on the GPU.
struct StepArguments {
  uint8_t* workspace;      // zeroed once, of workspace_bytes
  const GraphSlot* slots;  // [batch]
  const Scratch* scratch;
  Tensor q, k, v, out;
  Tensor sinks;             // [1, q_heads, 1]: a learned score that each softmax has besides the keys'; may be null
  int past;                 // -1 for each sequence's own length
  const void* past_tensor;  // if not null, read when the step runs, in place of `past`
  int past_bytes;
  SelectionParams params;
  float scale, softcap;
  double timeout;    // seconds to wait for the CPU
  bool gpu_selects;  // the GPU rescores and attends its candidates, where it would otherwise hand them to the CPU
  const uint8_t* next_weights;  // what the model reads after attention, to prefetch during the wait for rows
  int64_t next_bytes;
  bool paged;  // a dense step attends the blocks that its slots name
  // Above 1, the tensors hold so many tokens of one sequence, which all the slots name. They take the places of a
  // batch's sequences, `batch` at a time, and each selects as it would alone. A row that several lack is fetched once.
  int tokens;
};

int64_t workspace_bytes(const DecoderConfig& config);
void decode_step(Stream stream, const DecoderConfig& config, const StepArguments& arguments);

}  // namespace skv::cuda
