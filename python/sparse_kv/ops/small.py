"""A step's smallest operations on a GPU: csrc/cuda/elementwise.h. Each returns None for what it does not take."""

from typing import Any

import torch

from sparse_kv.core import native
from sparse_kv.ops.fused import shared_format

Tensor = torch.Tensor
# More tokens fill the GPU, and torch's kernels are then the quicker.
MAX_ROWS = 32
MAX_MATRIX_ROWS = 128
# torch's functions, each with our name for it and its number of operands.
OPERATIONS: dict[Any, tuple[str, int]] = {
    Tensor.add: ("add", 2),
    Tensor.mul: ("mul", 2),
    torch.nn.functional.silu: ("silu", 1),
    torch.sigmoid: ("sigmoid", 1),
}


def _row_stride(x: Tensor) -> int | None:
    """Returns the stride of a tensor that is one short list of contiguous rows."""
    if not x.dim() or x.stride(-1) != 1 or x.numel() > MAX_ROWS * x.shape[-1]:
        return None
    strides = [stride for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size > 1]
    return x.shape[-1] if x.is_contiguous() else strides[0] if len(strides) == 1 else None


def _launch(name: str, format: int, a: Tensor, b: Tensor, strides: tuple[int, int]) -> Tensor:
    out, sizes = a.new_empty(a.shape), (a.numel() // a.shape[-1], a.shape[-1])
    operation, addresses = native.cuda().OPERATIONS.index(name), (x.data_ptr() for x in (a, b, out))
    native.launch("elementwise", a, operation, format, *sizes, *strides, *addresses)
    return out


def elementwise(function: Any, operands: tuple[Any, ...]) -> Tensor | None:
    """Returns what one of the OPERATIONS does to tensors of one shape."""
    name, count = OPERATIONS.get(function, ("", -1))
    if len(operands) != count or not all(type(x) is Tensor and x.is_cuda for x in operands):
        return None
    a, b = operands[0], operands[-1]
    format, first, second = shared_format(a, b), _row_stride(a), _row_stride(b)
    if format is None or first is None or second is None or a.shape != b.shape:
        return None
    return _launch(name, format, a, b, (first, second))


def gather(x: Tensor, order: Tensor) -> Tensor | None:
    """Returns the columns in another order, which is contiguous int64."""
    format, stride = shared_format(x) if x.is_cuda else None, _row_stride(x)
    return None if format is None or stride is None else _launch("gather", format, x, order, (stride, 0))


def linear(x: Tensor, weight: Tensor) -> Tensor | None:
    """Returns a product with a plain matrix of few rows, for which cuBLAS takes two kernels."""
    if type(weight) is not Tensor or not x.is_cuda or len(weight) > MAX_MATRIX_ROWS or x.shape[-1] != weight.shape[1]:
        return None
    if (format := shared_format(x, weight)) is None or _row_stride(x) != x.shape[-1] or not weight.is_contiguous():
        return None
    out, tokens = x.new_empty(*x.shape[:-1], len(weight)), x.numel() // x.shape[-1]
    native.launch("multiply_small", x, weight.data_ptr(), *weight.shape, x.data_ptr(), tokens, out.data_ptr(), format)
    return out
