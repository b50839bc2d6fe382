// The GPU's side of a decode step. See python/sparse_kv/gpu/decoder.py for the whole exchange.
#pragma once

#include "base/layout.h"
#include "base/mailbox.h"
#include "base/reach.h"
#include "cuda/resident.h"
#include "cuda/scratch.h"
#include "cuda/tensor.h"

namespace skv::cuda {

// In mapped host memory. Per sequence, in this order.
struct Mailbox {
  Bell* bell;
  Note* notes;
  float* token;  // [q_heads + 2 * kv_heads][head_dim]
  const float *out, *lse;
  int32_t* candidates;        // [rankings][room]
  const uint8_t* new_sketch;  // [kv_heads][bytes]
};

// Fixed for the life of a decoder.
struct Plan {
  Layout layout;
  int unit, batch, rankings;
  int recent;  // rows in each ring
  int room;    // candidates per ranking that the mailbox holds; 0 if the GPU does not scan
  Mailbox mailbox;
};

struct StepArguments {
  uint8_t* workspace;  // zeroed once, of workspace_bytes
  const Slot* slots;   // [batch]
  const Scratch* scratch;
  Tensor q, k, v, out;
  int past;                 // -1 for each sequence's own length
  const void* past_tensor;  // if not null, read when the step runs, in place of `past`
  int past_bytes;
  Reach reach;
  float scale, softcap;
  double patience;  // seconds to wait for the CPU
  bool chooses;     // the GPU rescores and attends its candidates, where it would otherwise hand them to the CPU
};

int64_t workspace_bytes(const Plan& plan);
void decode_step(Stream stream, const Plan& plan, const StepArguments& arguments);

}  // namespace skv::cuda
