"""The one cache behind every API, and the batches that address it."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from sparse_kv.core import checks, memory, pool
from sparse_kv.core.native import cpu
from sparse_kv.core.options import ANCHORS, FORMATS, Options, Shape


class Batch(NamedTuple):
    """The sequences of one call, and where each stands: csrc/attention/batch.h."""

    sequences: Sequence[cpu.Sequence]
    lengths: torch.Tensor | int = -1  # -1: what each has stored
    table: torch.Tensor | None = None
    length_name: str = "past_len"
    trusted: bool = False
    max_length: int = checks.MAX_TOKENS


class Store:
    """Blocks in host memory, with their selector. `blocks=0` lets it grow as far as the machine allows."""

    def __init__(self, shape: Shape, options: Options, blocks: int = 0) -> None:
        self.shape, self.options, self.capacity = shape, options, blocks
        self.layout = (
            shape.layers,
            shape.kv_heads,
            shape.q_heads,
            shape.head_dim,
            options.block_size,
            FORMATS.index(options.kv_type),
            FORMATS.index(options.v_type or options.kv_type),
            bool(options.key_transform),
        )
        self._block_bytes = cpu.block_bytes(self.layout)
        self.native = cpu.Cache(
            self.layout,
            ANCHORS.index(options.anchor_type),
            options.anchor_num or 1,
            options.block_selection_mode == "SHARED",
            options.layer_step,
            options.token_step,
            options.layer_offset,
            blocks,
        )

    def tile_begin(self, position: int) -> int:
        """Where the tile that holds a position starts. Tiles start anew in each block."""
        return position - position % self.options.block_size % cpu.TILE

    def tile_index(self, position: int) -> int:
        block, token = divmod(position, self.options.block_size)
        return block * -(-self.options.block_size // cpu.TILE) + token // cpu.TILE

    def require_room(self, tokens: int) -> None:
        """Raises MemoryError if the rows of that many more tokens, in every layer, cannot fit."""
        size = tokens * self.shape.layers * self._block_bytes // self.options.block_size
        memory.require(size, f"storing {tokens:,} tokens as {self.options.kv_type}")

    def check_values(self, k: torch.Tensor, v: torch.Tensor) -> None:
        """Raises ValueError, as the CPU's write would, if a value is not finite or too large for its format."""
        peaks = torch.stack([torch.stack(x.aminmax()).abs().amax().float() for x in (k, v)]).tolist()
        cpu.check_magnitudes(self.layout, *peaks)

    def read(
        self, workers: cpu.Pool, row: Batch, layer: int, begin: int, end: int, dtype: torch.dtype, pin: bool = False
    ) -> torch.Tensor:
        """One sequence's keys and values as [2, tokens, kv_heads, head_dim], with each head's rows together."""
        size = (2, self.shape.kv_heads, end - begin, self.shape.head_dim)
        rows = _empty(size, dtype, pin).transpose(1, 2)
        pool.run(workers, self.native.read(row._replace(lengths=end), layer, rows[:1], rows[1:], begin))
        return rows


def _empty(size: Sequence[int], dtype: torch.dtype, pin: bool) -> torch.Tensor:
    """Pinning only makes a copy to the GPU faster, so it may fail."""
    if pin:
        with contextlib.suppress(MemoryError):
            return memory.pinned(size, dtype)
    return torch.empty(tuple(size), dtype=dtype, device="cpu")
