// Launching a kernel while the one before it still runs. A step has hundreds that take only a few microseconds each.
#pragma once

#include "cuda/common.cuh"

namespace skv::cuda {

// A kernel calls this before it touches memory that an earlier one uses. It lets the next one be launched in turn. What
// the kernel will read from main memory, it may prefetch beforehand.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Launches such a kernel: early if its code has the wait, which takes Hopper, and if a graph can hold that.
template <class... Params, class... Args>
void launch(void (*kernel)(Params...), dim3 grid, int threads, size_t shared, cudaStream_t stream,
            const Args&... args) {
  cudaFuncAttributes compiled;
  check(cudaFuncGetAttributes(&compiled, kernel), "finding a kernel");
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid,   dim3(threads), shared,
                                  stream, &early,        CUDART_VERSION >= 12030 && compiled.ptxVersion >= 90};
  check(cudaLaunchKernelEx(&config, kernel, args...), "launching a kernel");
}

}  // namespace skv::cuda
