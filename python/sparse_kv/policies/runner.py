"""Calling a policy on behalf of a store: its hooks, and its choices."""

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from sparse_kv.core.native import cpu
from sparse_kv.core.store import BlockStore
from sparse_kv.ops.history import History, Span, whole_blocks
from sparse_kv.ops.prefill import AttentionParams, Pairs
from sparse_kv.policies.base import PolicyContext, SparsePolicy
from sparse_kv.policies.prefill import PrefillPolicy
from sparse_kv.policies.translate import native_options

# The block ids that a growing store first tells its policy to expect.
FIRST_BLOCKS = 1024

# Ids mean something only within a store, so a policy that has served another since is initialized again.
_latest: "weakref.WeakValueDictionary[int, PolicyRunner]" = weakref.WeakValueDictionary()


class NotifiedBlocks(NamedTuple):
    """What the policy has been told of one layer of one sequence."""

    epoch: int = 0
    blocks: tuple[int, ...] = ()
    end: int = 0  # of the latest prefill chunk
    chunks: int = 0  # of the prompt that it belongs to


class PolicyRunner:
    """Calls one store's policy. `prefill` and `decode` are each phase's policy if Python must call it, or None."""

    def __init__(self, policy: SparsePolicy, store: BlockStore, layers: Sequence[int | None] | None) -> None:
        self._policy, self._store, self._size = policy, store, store.options.block_size
        self.prefill, decode = policy._for_phase(True) if policy._prefills() else None, policy._for_phase(False)
        self.decode = decode if decode is not None and native_options(decode, self._size) is None else None
        self.reads_every_row = isinstance(self.prefill, PrefillPolicy) and self.prefill._reads_every_row
        self.listens = policy._listens()
        layers = layers or range(store.shape.layers)
        self._layer_count, self._layer_ids = len(layers), [i for i, index in enumerate(layers) if index is not None]
        self.block_limit = store.capacity  # block ids stay below this; 0 in a store that grows
        self._room = 0
        self._epoch = 0  # advances whenever the policy may have forgotten what it was told

    def context(
        self, layer: int, q: torch.Tensor, position: int, params: AttentionParams, chunk: tuple[int, int] | None = None
    ) -> PolicyContext:
        """Describes queries from `position` on. In prefill, `chunk` is their index and the prompt's count of chunks."""
        layer_id, length = self._layer_ids[layer], position + len(q)
        return PolicyContext(*(chunk or (0, 1)), layer_id, q, chunk is not None, self._size, length, params.scale)

    def blocks(self, sequence: cpu.Sequence, length: int, like: torch.Tensor) -> list[int]:
        """Returns the ids of a sequence's full blocks, having initialized the policy for them."""
        runs = sequence.block_runs(0, length // self._size)
        blocks = [block for first, count in runs for block in range(first, first + count)]
        needed, shape = max(blocks, default=0) + 1, self._store.shape
        if needed > self._room or not self._serving():
            room = max(self._room, self.block_limit or max(FIRST_BLOCKS, 2 * needed))
            self._room, self._epoch = 0, self._epoch + 1
            _latest.update({id(part): self for part in self._policy._parts()})
            self._policy.initialize(self._layer_count, shape.kv_heads, shape.head_dim, room, like.dtype, like.device)
            self._room = room
        return blocks

    def notify(
        self,
        notified: NotifiedBlocks,
        layer: int,
        blocks: list[int],
        stored: Callable[[int, int], Iterable[torch.Tensor]],
        is_prefill: bool,
    ) -> NotifiedBlocks:
        """Tells the policy of the blocks that are new to it. `stored` gives pieces of rows."""
        known, size = notified.blocks if notified.epoch == self._epoch else (), self._size
        done = next((i for i, (old, new) in enumerate(zip(known, blocks, strict=False)) if old != new), len(known))
        hook = self._policy.on_prefill_offload if is_prefill else self._policy.on_decode_offload
        new = ((rows[0],) for rows in stored(done * size, len(blocks) * size)) if done < len(blocks) else ()
        by_block = (x for (keys,) in whole_blocks(new, (len(blocks) - done) * size, size) for x in keys.split(size))
        for block, keys in zip(blocks[done:], by_block, strict=True):
            hook(block, self._layer_ids[layer], keys.clone(memory_format=torch.contiguous_format), size)
        return notified._replace(epoch=self._epoch, blocks=tuple(blocks))

    def reset(self) -> None:
        if self._room and self._serving():
            self._epoch += 1
            self._policy.reset()

    def attend(
        self, history: History, blocks: list[int], context: PolicyContext, params: AttentionParams
    ) -> tuple[torch.Tensor, Pairs]:
        """Attends a prefill chunk. Also returns how many pairs of a query and a key each head left out, as a mean."""
        q, policy, size, piece = context.query, self.prefill, self._size, self._store.options.prefill_chunk_size
        assert q is not None
        position = context.total_kv_len - len(q)
        if isinstance(policy, PrefillPolicy) and not policy._overrides("select_blocks"):
            last = context.query_chunk_idx == context.num_query_chunks - 1
            with torch.cuda.device(q.device if q.is_cuda else -1):
                return policy._attend(q, position, history, params, piece, last)
        offered = blocks[: position // size]
        places = self.choose(offered, context)
        spans: list[Span] = []
        for begin, end in [*((i * size, (i + 1) * size) for i in places), (len(offered) * size, position)]:
            spans.append((spans.pop()[0] if spans and spans[-1][1] == begin else begin, end))
        out = history.attend(q, position, params, piece, spans)
        return out, (len(offered) - len(places)) * size * len(q)

    def choose(self, blocks: list[int], context: PolicyContext) -> list[int]:
        """Asks the policy to select among blocks, and returns their ascending places in the sequence."""
        policy = self.prefill if context.is_prefill else self.decode
        if not blocks or policy is None:
            return []
        name, answer = f"{type(policy).__name__}.select_blocks", policy.select_blocks(list(blocks), context)
        try:
            chosen = set(map(operator.index, answer.tolist() if isinstance(answer, torch.Tensor) else answer))
        except TypeError:
            raise TypeError(f"{name} returned {answer!r}, and needs to return a list of block ids") from None
        if unknown := chosen.difference(blocks):
            raise ValueError(f"{name} returned block {min(unknown)}, and needs to choose among available_blocks")
        return [place for place, block in enumerate(blocks) if block in chosen]

    def _serving(self) -> bool:
        return all(_latest.get(id(part)) is self for part in self._policy._parts())
