"""The native block store, and the structs that address it."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch

from sparse_kv.core import checks, memory, pool
from sparse_kv.core.native import cpu
from sparse_kv.core.options import ANCHORS, FORMATS, CacheOptions, Shape

# Sequences of max_seq_len that a store has room for, where the address space is limited.
MAX_LIMITED_SEQUENCES = 256


class Layout(NamedTuple):
    """The sizes and formats that decide where things lie in a block: csrc/base/layout.h."""

    layers: int
    kv_heads: int
    q_heads: int
    head_dim: int
    block_len: int
    k_format: int
    v_format: int
    transform: bool

    @classmethod
    def of(cls, shape: Shape, options: CacheOptions) -> "Layout":
        formats = FORMATS.index(options.kv_type), FORMATS.index(options.v_type or options.kv_type)
        heads = shape.kv_heads, shape.q_heads, shape.head_dim
        return cls(shape.layers, *heads, options.block_size, *formats, bool(options.key_transform))


class BlockPart(IntEnum):
    """The kinds of data that a block has in one layer: csrc/store/snapshot.h. Files use these names, in lower case."""

    ROWS = 0
    SUMMARIES = 1
    IMPORTANCE = 2
    ANCHORS = 3


class NativeBatch(NamedTuple):
    """The sequences of one native call, and where each stands: csrc/attention/batch.h."""

    sequences: Sequence[cpu.Sequence] | cpu.SequenceSlots
    lengths: torch.Tensor | int = -1  # -1: what each has stored
    table: torch.Tensor | None = None
    length_name: str = "past_len"
    trusted: bool = False
    max_length: int = checks.MAX_TOKENS

    @property
    def listed(self) -> Sequence[cpu.Sequence]:
        """The sequences. Only a decode step's can be slots instead."""
        assert not isinstance(self.sequences, cpu.SequenceSlots)
        return self.sequences


class BlockStore:
    """Blocks in host memory, with their selector. With `blocks=0` the store grows as far as the machine allows."""

    def __init__(self, shape: Shape, options: CacheOptions, blocks: int = 0) -> None:
        self.shape, self.options, self.capacity, self.layout = shape, options, blocks, Layout.of(shape, options)
        self._block_bytes = cpu.block_bytes(self.layout)
        if not blocks and (space := memory.address_space()) is not None:
            # A store reserves its addresses at once. Under a limit it leaves half, and takes no more than it may use.
            usable = MAX_LIMITED_SEQUENCES * -(-options.max_seq_len // options.block_size)
            blocks = max(1, min(space // 2 // (self._block_bytes * shape.layers), usable))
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
        """Returns where the tile that holds a position starts. Tiles start anew in each block."""
        return position - position % self.options.block_size % cpu.TILE

    def tile_index(self, position: int) -> int:
        block, token = divmod(position, self.options.block_size)
        return block * -(-self.options.block_size // cpu.TILE) + token // cpu.TILE

    def bytes_for(self, tokens: int) -> int:
        """Returns the bytes that this many tokens' rows take."""
        return tokens * self.shape.layers * self._block_bytes // self.options.block_size

    def require_room(self, tokens: int) -> None:
        """Raises MemoryError if the rows of that many more tokens, in every layer, cannot fit."""
        size = self.bytes_for(tokens)
        memory.require(size, f"storing {tokens:,} tokens as {self.options.kv_type}")

    def check_values(self, k: torch.Tensor, v: torch.Tensor) -> None:
        """Raises ValueError, as the CPU's write would, if a value is not finite or too large for its format."""
        peaks = torch.stack([torch.stack(x.aminmax()).abs().amax().float() for x in (k, v)]).tolist()
        cpu.check_magnitudes(self.layout, *peaks)

    def read(
        self,
        workers: cpu.Pool,
        row: NativeBatch,
        layer: int,
        begin: int,
        end: int,
        dtype: torch.dtype,
        pin: bool = False,
    ) -> torch.Tensor:
        """Reads a sequence's keys and values as [2, tokens, kv_heads, head_dim], with each head's rows together."""
        size = (2, self.shape.kv_heads, end - begin, self.shape.head_dim)
        rows = (memory.staging(size, dtype) if pin else torch.empty(size, dtype=dtype, device="cpu")).transpose(1, 2)
        pool.run(workers, self.native.read(row._replace(lengths=end), layer, rows[:1], rows[1:], begin))
        return rows
