# mypy: allow-untyped-defs
# ruff: noqa: ANN001, ANN201
# Triton gives annotations a meaning of its own, so kernels have only those.
"""What the Triton kernels share: their tile sizes, and how they address tensors."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

LOG2_E = 1.4426950408889634


def padded(dim: int) -> int:
    return max(16, triton.next_power_of_2(dim))


@triton.jit
def load_rows(x, first, rows, stride: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, PADDED: tl.constexpr):
    """Loads a tile from row `first` of `rows`. What lies past the edges reads as zero."""
    row, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    return tl.load(x + first.to(tl.int64) * stride + row * stride + channel, (first + row < rows) & (channel < DIM), 0)


def described(x: torch.Tensor, tile: list[int]) -> Any:
    """Describes a tensor for Hopper's copy engine. Elsewhere it returns None: Triton's emulation spills registers."""
    return TensorDescriptor.from_tensor(x.clone() if x.data_ptr() % 16 else x, tile) if tuned(x) else None


def tuned(x: torch.Tensor) -> bool:
    """Says whether to use the large tiles. The small ones fit in the 99 KB of shared memory of an RTX 3090."""
    return x.shape[-1] <= 128 and _is_hopper(x.device)


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] == 9


def for_attention(q: torch.Tensor) -> dict[str, int]:
    if q.shape[2] > 128:
        return {"QUERIES": 32, "KEYS": 32, "num_warps": 4, "num_stages": 2}
    if tuned(q):  # two stages go to the list of blocks
        return {"QUERIES": 128, "KEYS": 128, "num_warps": 8, "num_stages": 5}
    return {"QUERIES": 64, "KEYS": 32, "num_warps": 4, "num_stages": 3}


def for_estimate(q: torch.Tensor, cells: int) -> dict[str, int]:
    """Returns the estimate kernel's tile sizes. A tile's columns hold whole blocks of `cells`."""
    if tuned(q):
        return {"ROWS": 128, "COLUMNS": 128, "num_warps": 8, "num_stages": 3}
    return {"ROWS": 32 if cells > 64 else 64, "COLUMNS": max(64, cells), "num_warps": 4, "num_stages": 2}
