"""The bounded set of blocks that the model's device keeps, in front of the host's store."""

import contextlib
import itertools
from collections import abc
from collections.abc import Iterable, Iterator, Set

import torch

from sparse_kv.adapters import context
from sparse_kv.adapters.eviction import EvictionPolicy
from sparse_kv.cache.kv_cache import KVCache, RowReader
from sparse_kv.cache.sequence import Sequence
from sparse_kv.core import checks
from sparse_kv.core.native import cpu
from sparse_kv.engine.commands import ScheduledChunk
from sparse_kv.gpu.transfer import PIECE_TOKENS
from sparse_kv.ops.pattern import Pattern


class DeviceBlocks:
    """Copies of full blocks, in the model's dtype. The host keeps every block, so evicting one moves nothing."""

    def __init__(self, count: int, size: int, policy: EvictionPolicy) -> None:
        self.count, self.size, self.policy = count, size, policy
        self.slots: dict[int, int] = {}  # by the scheduler's name for a block
        self.loaded_tokens = 0  # from the host, summed over layers
        self._free = list(reversed(range(count)))
        self._filled: dict[int, set[int]] = {}  # per slot, the layers that have been copied
        self.rows: dict[int, torch.Tensor] = {}  # per layer, [2, count * size, kv_heads, head_dim]
        self._step = 0

    def plan(self, names: Iterable[int]) -> None:
        """Finds slots for the blocks that a step reads, while there are any that it does not read.

        Were those victims too, a sequence longer than the set would evict each block just before its next use.
        """
        self._step += 1
        wanted = dict.fromkeys(names)
        for name in wanted:
            if name in self.slots:
                self.policy.on_block_access(self.slots[name], self._step)
        missing = [name for name in wanted if name not in self.slots]
        idle = {slot: name for name, slot in self.slots.items() if name not in wanted} if missing else {}
        for name in missing[: len(self._free) + len(idle)]:
            if not self._free:
                victim = checks.integer("select_victim's result", self.policy.select_victim(set(idle)))
                if victim not in idle:
                    raise ValueError(f"select_victim's result is {victim}, and needs to be one of the candidates")
                self.release([idle.pop(victim)])
            slot = self.slots[name] = self._free.pop()
            self._filled[slot] = set()
            self.policy.on_block_allocated(slot, self._step)

    def release(self, names: Iterable[int]) -> None:
        for name in names:
            if (slot := self.slots.pop(name, None)) is not None:
                self._free.append(slot)
                self.policy.on_block_evicted(slot)

    def holds(self, layer: int, slot: int | None) -> bool:
        return slot is not None and layer in self._filled[slot]

    def read(self, layer: int, slots: abc.Sequence[int]) -> torch.Tensor:
        """Returns the rows of these slots, without a copy where they are adjacent."""
        runs = [[slot for _, slot in run] for _, run in itertools.groupby(enumerate(slots), lambda at: at[1] - at[0])]
        parts = [self.rows[layer][:, run[0] * self.size : (run[-1] + 1) * self.size] for run in runs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def is_whole(self, slot: int, layers: Set[int]) -> bool:
        return self._filled[slot] >= layers

    def fill(self, layer: int, slots: dict[int, int], begin: int, piece: torch.Tensor) -> None:
        """Keeps what has a slot of a sequence's rows from `begin` on. `slots` is by place in the sequence."""
        size, end = self.size, begin + piece.shape[1]
        self.loaded_tokens += end - begin
        for index in range(begin // size, -(-end // size)):
            if (slot := slots.get(index)) is None:
                continue
            if layer not in self.rows:
                self.rows[layer] = piece.new_empty(2, self.count * size, *piece.shape[2:])
            low, high, shift = max(begin, index * size), min(end, (index + 1) * size), (slot - index) * size
            self.rows[layer][:, low + shift : high + shift] = piece[:, low - begin : high - begin]
            if high % size == 0:
                self._filled[slot].add(layer)


class OffloadReader(RowReader):
    """Reads a chunk's earlier tokens from the device's blocks where it can, and keeps the Context up to date."""

    def __init__(self, cache: KVCache, sequence: Sequence, blocks: DeviceBlocks, chunk: ScheduledChunk) -> None:
        super().__init__(cache, sequence)
        self.blocks, self._chunk = blocks, chunk
        # The blocks that will always read the same. Under the key transform the latest rows come from exact copies.
        self.names = chunk.blocks[: max(0, chunk.past - cpu.TILE * bool(cache.options.key_transform)) // blocks.size]

    def prefilling(
        self, layer: int, past: int, like: torch.Tensor, dense: bool
    ) -> contextlib.AbstractContextManager[None]:
        context.describe_chunk(self._chunk)
        return super().prefilling(layer, past, like, dense and not self.blocks.slots)

    def pieces(self, layer: int, begin: int, end: int, like: torch.Tensor) -> Iterator[torch.Tensor]:
        for piece in self._pieces(layer, begin, end, like):
            context.describe_piece(piece)
            yield piece

    def partial_pieces(
        self, layer: int, end: int, pattern: Pattern | None, like: torch.Tensor
    ) -> Iterator[torch.Tensor]:
        """Fetches parts of blocks, which cannot be kept, only where the whole ones have no room."""
        if self.names and all(name in self.blocks.slots for name in self.names):
            return self.pieces(layer, 0, end, like)
        return super().partial_pieces(layer, end, pattern, like)

    def page_in(self, like: torch.Tensor) -> None:
        """Copies what the device lacks of the first blocks that have slots, and tells the sequence where they lie."""
        blocks, layers = self.blocks, {layer for layer, params in self.cache.params.items() if not params.sliding}
        places = [blocks.slots[name] for name in itertools.takewhile(blocks.slots.__contains__, self.names)]
        first = next((index for index, slot in enumerate(places) if not blocks.is_whole(slot, layers)), len(places))
        for layer in sorted(layers) if first < len(places) else ():
            for _ in self._pieces(layer, first * blocks.size, len(places) * blocks.size, like):
                pass  # reading a block keeps it
        self.sequence.gpu[like.device].use_blocks(places, blocks.rows)

    def _pieces(self, layer: int, begin: int, end: int, like: torch.Tensor) -> Iterator[torch.Tensor]:
        blocks, size = self.blocks, self.blocks.size
        whole = range(-(-begin // size), min(end // size, len(self.names)))
        slots = {index: blocks.slots[self.names[index]] for index in whole if self.names[index] in blocks.slots}
        indices = range(begin // size, -(-end // size) if begin < end else 0)
        runs = [
            (held, list(run)) for held, run in itertools.groupby(indices, lambda i: blocks.holds(layer, slots.get(i)))
        ]
        for held, run in runs:
            if held:
                step = max(1, PIECE_TOKENS // size)
                for first in range(0, len(run), step):
                    yield blocks.read(layer, [slots[index] for index in run[first : first + step]])
                continue
            position = max(begin, run[0] * size)
            for piece in super().pieces(layer, position, min(end, (run[-1] + 1) * size), like):
                blocks.fill(layer, slots, position, piece)
                position += piece.shape[1]
                yield piece
