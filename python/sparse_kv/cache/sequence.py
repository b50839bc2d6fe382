"""One sequence of tokens, with all of its state."""

import copy
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch

from sparse_kv.cache.checkpoint import RowCheckpoint
from sparse_kv.cache.usage import AttentionUsage
from sparse_kv.core.memory import HostCopier
from sparse_kv.core.store import BlockStore, NativeBatch
from sparse_kv.gpu.snapshot import GpuStateSnapshot
from sparse_kv.gpu.state import GpuSequenceState
from sparse_kv.ops.prefill import AttentionParams, Pairs
from sparse_kv.policies.runner import NotifiedBlocks

# The state of a hybrid model's layers that are not attention, by "LAYER.KIND.INDEX", each [1, ...].
# These tensors are never written: a step replaces them. So forks and checkpoints share them.
RecurrentState = Mapping[str, torch.Tensor]


class Checkpoint(NamedTuple):
    """What truncating alone cannot bring back, in host memory."""

    recurrent: RecurrentState
    rows: RowCheckpoint | None = None


class Sequence:
    """A sequence's blocks, GPU state, recurrent state and checkpoints.

    A *position* counts padding too, which has no keys or values. Without padding it is the length.
    Synchronize the backend before calling any method but `advance`.
    """

    def __init__(self, store: BlockStore, table: torch.Tensor | None = None) -> None:
        self.store = store
        self.table = table  # a caller's block table, int32 [blocks]. Without one, blocks are taken as needed.
        self.native = store.native.new_sequence(table is None)
        self.length = 0  # tokens that every layer has finished
        self.padding: list[int] = []  # ascending positions
        self.recurrent: RecurrentState = {}
        self.checkpoints: dict[int, Checkpoint] = {}  # by position
        self._previous: tuple[int, RecurrentState] = (0, {})  # before the latest step, to undo it
        self.gpu: dict[torch.device, GpuSequenceState] = {}
        self.gpu_pending: dict[int, GpuStateSnapshot] = {}  # by layer: what its next call puts on the GPU
        # For selection, by layer.
        self.last_queries: dict[int, tuple[int, torch.Tensor]] = {}  # where the prompt's end, and the queries
        self.preselected: dict[int, tuple[int, list[int]]] = {}  # among how many blocks, and the best of them
        self.notified: dict[int, NotifiedBlocks] = {}
        self.importance_stale = False  # prompt tokens have come since importance was computed
        self._pairs = 0.0  # of a prompt's query and a key that it may see
        self._left_out: dict[torch.device | None, Pairs] = {}  # of those, by where they were counted

    @property
    def position(self) -> int:
        return self.length + len(self.padding)

    def stored_length(self) -> int:
        """The tokens that the store has in every layer."""
        return min(map(self.native.length, range(self.store.shape.layers)))

    def as_batch(self, past: int = -1) -> NativeBatch:
        return native_batch([self], past)

    def advance(self, tokens: int, recurrent: RecurrentState, padding: Collection[int] = ()) -> None:
        """Counts a step's tokens, once every layer has stored them. `padding` has the positions that it skipped."""
        self._previous = (self.position, self.recurrent)
        self.length, self.recurrent = self.length + tokens, recurrent
        if padding:
            self.padding = [*self.padding, *padding]  # a new list, since forks share it

    def forget_previous(self) -> None:
        """Frees the recurrent state from before the latest step, which can then no longer be undone."""
        self._previous = (0, {})

    def fork(self, *, gpu: bool = True) -> "Sequence":
        """A copy that shares the blocks until either writes. With `gpu` it copies the GPU state too."""
        other = copy.copy(self)
        other.native = self.native.clone()
        for name in ("checkpoints", "last_queries", "preselected", "notified", "_left_out"):
            setattr(other, name, dict(getattr(self, name)))
        other.gpu = {device: state.clone() for device, state in self.gpu.items()} if gpu else {}
        other.gpu_pending = dict(self.gpu_pending) if gpu else {}
        return other

    def take_gpu_state(self, donor: "Sequence", length: int) -> None:
        """Moves another sequence's GPU state here. The two must have their first `length` tokens in common."""
        self.gpu, donor.gpu = donor.gpu, {}
        for state in self.gpu.values():
            state.truncate(length, forget_hot=True)
        self.gpu_pending |= {layer: own.truncate(length) for layer, own in donor.gpu_pending.items()}
        donor.gpu_pending = {}

    def save_checkpoint(self, *, rows: bool = True) -> None:
        """Makes the present position one that a rewind returns to exactly. `rows` adds the latest exact rows."""
        to_host = HostCopier()
        recurrent = {name: x if x.is_cpu else to_host(x) for name, x in self.recurrent.items()}
        held = RowCheckpoint.of(self.store, self.native, self.length, self.gpu, self.gpu_pending) if rows else None
        if recurrent or held:
            self.checkpoints[self.position] = Checkpoint(recurrent, held)

    def restore_points(self) -> list[int]:
        """The positions at which the recurrent state is known."""
        return sorted({0, self._previous[0], self.position, *self.checkpoints})

    def truncate(self, position: int, recurrent: RecurrentState | None = None) -> None:
        """Rewinds every layer. A hybrid model needs one of `restore_points`, or its state there as `recurrent`.

        It takes no memory. Call `restore_rows` before the next step.
        """
        length = position - bisect_left(self.padding, position)
        self.recurrent = self._recurrent_at(position) if recurrent is None else recurrent
        self.native.truncate(length)
        self.length, self.padding = length, self.padding[: position - length]
        self.checkpoints = {at: kept for at, kept in self.checkpoints.items() if at <= position}
        if self._previous[0] >= position:
            self._previous = (0, {})
        self.last_queries = {
            layer: (min(end, length), q[: len(q) - max(0, end - length)])
            for layer, (end, q) in self.last_queries.items()
            if end - len(q) < length
        }
        self.gpu_pending = {layer: own.truncate(length) for layer, own in self.gpu_pending.items()}
        for state in self.gpu.values():
            state.truncate(length)

    def restore_rows(self, params: Mapping[int, AttentionParams]) -> None:
        """Puts back the exact rows of a checkpoint at the present position. A shared last block is copied for that."""
        if (checkpoint := self.checkpoints.get(self.position)) and checkpoint.rows:
            checkpoint.rows.restore(self.store, self.native, self.length, self.gpu, self.gpu_pending, params)

    def move_to_host(self) -> None:
        """Frees the device's copies of the recurrent state. The present position must be a checkpoint."""
        if self.recurrent:
            self.recurrent, self._previous = self.checkpoints[self.position].recurrent, (0, {})

    def count_pairs(self, past: int, end: int, left_out: Pairs) -> None:
        """Counts one layer's attention of the prompt tokens [past, end), towards the prefill's density."""
        where = left_out.device if isinstance(left_out, torch.Tensor) else None
        self._left_out[where] = self._left_out.get(where, 0.0) + left_out
        self._pairs += (end - past) * (past + end + 1) / 2

    def usage(self) -> AttentionUsage:
        self._left_out = {None: (left_out := sum(map(float, self._left_out.values()), 0.0))}
        return AttentionUsage(*self.native.usage(), left_out, self._pairs)

    def reset_usage(self) -> None:
        self.native.reset_usage()
        self._pairs, self._left_out = 0.0, {}

    def bytes(self, device_type: str) -> int:
        """The memory that it holds on a kind of device, apart from its blocks and its checkpoints' rows."""
        states = [self.recurrent, self._previous[1], *(kept.recurrent for kept in self.checkpoints.values())]
        tensors = {x.data_ptr(): x for state in states for x in state.values() if x.device.type == device_type}
        own = self.native.bytes() if device_type == "cpu" else sum(state.bytes() for state in self.gpu.values())
        return own + sum(x.nbytes for x in tensors.values())

    def _recurrent_at(self, position: int) -> RecurrentState:
        if not position or not self.recurrent:
            return {}
        if position == self.position:
            return self.recurrent
        if position == self._previous[0]:
            return self._previous[1]
        return {name: x.to(self.recurrent[name].device) for name, x in self.checkpoints[position].recurrent.items()}


def native_batch(sequences: Iterable[Sequence], past: torch.Tensor | int = -1) -> NativeBatch:
    """Describes sequences of one store for a native call. A `past` of -1 means after what each has stored."""
    first, *others = sequences
    table = None if first.table is None else first.table[None]
    if table is not None and others:
        table = torch.stack([each.table for each in (first, *others) if each.table is not None])
    natives = [each.native for each in (first, *others)]
    return NativeBatch(natives, past, table, max_length=first.store.options.max_seq_len)
