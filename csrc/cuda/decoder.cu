// Launches a decode step's kernels.
#include "cuda/step.cuh"

namespace skv::cuda {
namespace {

void launch_kernels(cudaStream_t stream, const StepContext& c, bool scans) {
  post(stream, c, !scans);
  if (scans) {
    scan(stream, c, c.step.gpu_selects && c.step.tokens == 1);
    nominate(stream, c);
  }
  fetch(stream, c);
  if (c.step.gpu_selects) {
    rescore(stream, c);
    attend_chosen(stream, c);
  }
  if (c.step.paged) attend_blocks(stream, c);
  merge(stream, c);
}

// Narrows the step of one sequence's tokens to as many from `first` on as a batch holds.
StepContext tokens_from(StepContext c, int first) {
  const int left = c.step.tokens - first;
  if (left > c.config.batch) c.step.next_bytes = 0;
  c.config.batch = c.step.tokens = std::min(c.config.batch, left);
  if (c.step.past >= 0) c.step.past += first;
  for (Tensor* each : {&c.step.q, &c.step.k, &c.step.v, &c.step.out}) {
    each->data = static_cast<uint8_t*>(each->data) + first * each->row_stride * value_bits(each->format) / 8;
  }
  return c;
}

}  // namespace

int64_t workspace_bytes(const DecoderConfig& config) {
  BumpAllocator memory{0};
  allocate_workspace(config, memory);
  return memory.bytes;
}

void decode_step(Stream stream_handle, const DecoderConfig& config, const StepArguments& arguments) {
  const cudaStream_t stream = stream_of(stream_handle);
  BumpAllocator memory{reinterpret_cast<uintptr_t>(arguments.workspace)};
  StepContext c{config, arguments, allocate_workspace(config, memory)};
  const SelectionParams& params = arguments.params;
  const bool scans = config.max_candidates > 0 &&
                     (params.budget != SelectionParams::kUnlimited || params.top_blocks != SelectionParams::kUnlimited);
  c.step.gpu_selects &= scans;
  c.step.paged &= !scans && params.sliding == 0;
  if (arguments.tokens == 1) return launch_kernels(stream, c, scans);
  for (int first = 0; first < arguments.tokens; first += config.batch) {
    launch_kernels(stream, tokens_from(c, first), scans);
  }
}

}  // namespace skv::cuda
