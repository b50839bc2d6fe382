"""The bounded set of blocks that the model's device keeps, in front of the host's store."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch

from sparse_kv.attention import Attention
from sparse_kv.core import checks
from sparse_kv.core.native import cpu
from sparse_kv.core.store import Store
from sparse_kv.engine.context import get_context
from sparse_kv.engine.eviction import EvictionPolicy
from sparse_kv.gpu.transfer import PIECE_TOKENS
from sparse_kv.ops.pattern import Pattern
from sparse_kv.ops.prefill import Scoring


class DeviceBlocks:
    """Copies of full blocks, in the model's dtype. The host keeps every block, so evicting one moves nothing."""

    def __init__(self, count: int, size: int, policy: EvictionPolicy) -> None:
        self.count, self.size, self.policy = count, size, policy
        self.slots: dict[int, int] = {}  # by the scheduler's name for a block
        self.loaded_tokens = 0  # from the host, summed over layers
        self._free = list(reversed(range(count)))
        self._filled: dict[int, set[int]] = {}  # per slot, the layers that have been copied
        self._rows: dict[int, torch.Tensor] = {}  # per layer, [2, count * size, kv_heads, head_dim]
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

    def read(self, layer: int, slots: Sequence[int]) -> torch.Tensor:
        """Without a copy, where the slots are adjacent."""
        runs = [[slot for _, slot in run] for _, run in itertools.groupby(enumerate(slots), lambda at: at[1] - at[0])]
        parts = [self._rows[layer][:, run[0] * self.size : (run[-1] + 1) * self.size] for run in runs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def fill(self, layer: int, slots: dict[int, int], begin: int, piece: torch.Tensor) -> None:
        """Keeps what has a slot of a sequence's rows from `begin` on. `slots` is by place in the sequence."""
        size, end = self.size, begin + piece.shape[1]
        self.loaded_tokens += end - begin
        for index in range(begin // size, -(-end // size)):
            if (slot := slots.get(index)) is None:
                continue
            if layer not in self._rows:
                self._rows[layer] = piece.new_empty(2, self.count * size, *piece.shape[2:])
            low, high, shift = max(begin, index * size), min(end, (index + 1) * size), (slot - index) * size
            self._rows[layer][:, low + shift : high + shift] = piece[:, low - begin : high - begin]
            if high % size == 0:
                self._filled[slot].add(layer)


class OffloadedAttention(Attention):
    """Reads earlier tokens from the device's blocks where it can, and otherwise from the host."""

    def __init__(self, store: Store, workers: cpu.Pool, blocks: DeviceBlocks) -> None:
        super().__init__(store, workers)
        self.blocks = blocks
        self.names: Sequence[int] = ()  # of the final blocks of the row that is being attended

    def final_blocks(self, names: Sequence[int], length: int) -> Sequence[int]:
        """Those that will always read the same. Under the key transform the latest rows are read from exact copies."""
        return names[: max(0, length - cpu.TILE * bool(self.options.key_transform)) // self.blocks.size]

    def pieces(self, layer: int, b: int, begin: int, end: int, like: torch.Tensor) -> Iterator[torch.Tensor]:
        for piece in self._pieces(layer, b, begin, end, like):
            get_context().prev_kv_chunks = [(piece[0], piece[1])]
            yield piece

    def partial_pieces(
        self, layer: int, b: int, end: int, pattern: Pattern | None, like: torch.Tensor
    ) -> Iterator[torch.Tensor]:
        """Parts of blocks cannot be kept, so they are worth fetching only where the whole ones have no room."""
        if self.names and all(name in self.blocks.slots for name in self.names):
            return self.pieces(layer, b, 0, end, like)
        return super().partial_pieces(layer, b, end, pattern, like)

    def _streams_all(self, layer: int, scoring: Scoring) -> bool:
        return not self.blocks.slots and super()._streams_all(layer, scoring)

    def _pieces(self, layer: int, b: int, begin: int, end: int, like: torch.Tensor) -> Iterator[torch.Tensor]:
        blocks, size = self.blocks, self.blocks.size
        whole = range(-(-begin // size), min(end // size, len(self.names)))
        slots = {index: blocks.slots[self.names[index]] for index in whole if self.names[index] in blocks.slots}
        indices = range(begin // size, -(-end // size) if begin < end else 0)
        runs = [
            (held, list(run)) for held, run in itertools.groupby(indices, lambda i: blocks.holds(layer, slots.get(i)))
        ]
        for held, run in runs:
            if held:
                most = max(1, PIECE_TOKENS // size)
                for first in range(0, len(run), most):
                    yield blocks.read(layer, [slots[index] for index in run[first : first + most]])
                continue
            position = max(begin, run[0] * size)
            for piece in super().pieces(layer, b, position, min(end, (run[-1] + 1) * size), like):
                blocks.fill(layer, slots, position, piece)
                position += piece.shape[1]
                yield piece
