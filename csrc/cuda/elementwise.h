// A step's smallest operations, with the bits that torch gives them.
//
// torch's kernels start only when the one before has ended, and let the next start only then. Each of those waits takes
// as long as such a kernel, and a step has a thousand. These are launched early, as cuda/launch.cuh says.
#pragma once

#include <array>

#include "cuda/tensor.h"

namespace skv::cuda {

enum class Operation { kAdd, kMultiply, kSilu, kSigmoid, kGather };
constexpr std::array kOperationNames{"add", "mul", "silu", "sigmoid", "gather"};

// `a` and `b` are [rows][columns] with these strides, and `out` is contiguous. For a gather, `b` is int64 [columns]:
// the column of `a` that each is taken from.
struct ElementwiseArguments {
  Operation operation;
  Format format;
  int rows, columns;
  const void *a, *b;
  int64_t a_stride, b_stride;
  void* out;
};

void elementwise(Stream stream, const ElementwiseArguments& arguments);

// out[tokens][rows] = x[tokens][columns] times a small matrix, transposed. All are contiguous, and in one format.
void multiply_small(Stream stream, const void* matrix, int rows, int columns, const void* x, int tokens, void* out,
                    Format format);

}  // namespace skv::cuda
