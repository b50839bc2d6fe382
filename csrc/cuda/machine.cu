#include "cuda/common.cuh"
#include "cuda/machine.h"

namespace skv::cuda {
namespace {

__global__ void empty_kernel() {}

}  // namespace

int runtime_version() { return CUDART_VERSION; }

std::string kernel_problem() {
  cudaFuncAttributes compiled;
  const cudaError_t status = cudaFuncGetAttributes(&compiled, empty_kernel);
  cudaGetLastError();
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

bool has_watchdog(int device) {
  int timeout = 0;
  check(cudaDeviceGetAttribute(&timeout, cudaDevAttrKernelExecTimeout, device), "asking for the GPU's watchdog");
  return timeout != 0;
}

}  // namespace skv::cuda
