"""Calling a policy on behalf of a store: its hooks, and its choices."""

import operator
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from sparse_kv.core.native import cpu
from sparse_kv.core.store import Store
from sparse_kv.ops.history import History, Span
from sparse_kv.ops.prefill import Scoring
from sparse_kv.policies.base import PolicyContext, SparsePolicy
from sparse_kv.policies.pattern import PatternPolicy
from sparse_kv.policies.translate import native_options

# The block ids that a growing store first tells its policy to expect.
FIRST_BLOCKS = 1024

# Ids mean something only within a store, so a policy that has served another since is initialized again.
_latest: "weakref.WeakValueDictionary[int, Runner]" = weakref.WeakValueDictionary()
_runners: "weakref.WeakKeyDictionary[Store, Runner]" = weakref.WeakKeyDictionary()


class Heard(NamedTuple):
    """What the policy has been told of one layer of one sequence."""

    epoch: int = 0
    blocks: tuple[int, ...] = ()
    end: int = 0  # of the latest prefill chunk
    chunks: int = 0  # of the prompt that it belongs to

    def cut(self, blocks: int) -> "Heard":
        return self._replace(blocks=self.blocks[:blocks])


class Runner:
    """`prefill` and `decode` are the policies that Python must ask, or None."""

    def __init__(self, policy: SparsePolicy, store: Store) -> None:
        self._policy, self._shape, self._options = policy, store.shape, store.options
        self._size = store.options.block_size
        self.prefill, decode = policy._half(True) if policy._prefills() else None, policy._half(False)
        self.decode = decode if decode is not None and native_options(decode, self._size) is None else None
        self.listens = policy._listens()
        self._room = 0
        self._epoch = 0  # advances whenever the policy may have forgotten what it was told

    @classmethod
    def of(cls, store: Store) -> "Runner | None":
        if store.options.policy is not None and store not in _runners:
            _runners[store] = cls(store.options.policy, store)
        return _runners.get(store)

    def blocks(self, sequence: cpu.Sequence, length: int, capacity: int, like: torch.Tensor) -> list[int]:
        """The ids of the full blocks, with the policy initialized for them. `capacity` is 0 in a store that grows."""
        stretches = sequence.stretches(0, length // self._size)
        blocks = [block for first, count in stretches for block in range(first, first + count)]
        needed, shape = max(blocks, default=0) + 1, self._shape
        if needed > self._room or not self._serving():
            room = max(self._room, capacity or max(FIRST_BLOCKS, 2 * needed))
            self._room, self._epoch = 0, self._epoch + 1
            _latest.update({id(part): self for part in self._policy._parts()})
            self._policy.initialize(shape.layers, shape.kv_heads, shape.head_dim, room, like.dtype, like.device)
            self._room = room
        return blocks

    def announce(
        self,
        heard: Heard,
        layer: int,
        blocks: list[int],
        stored: Callable[[int, int], Iterable[torch.Tensor]],
        is_prefill: bool,
    ) -> Heard:
        """Tells the policy of those blocks that it does not know. `stored` gives pieces of rows."""
        known, size, left = heard.blocks if heard.epoch == self._epoch else (), self._size, None
        done = next((i for i, (old, new) in enumerate(zip(known, blocks, strict=False)) if old != new), len(known))
        hook = self._policy.on_prefill_offload if is_prefill else self._policy.on_decode_offload
        for rows in stored(done * size, len(blocks) * size) if done < len(blocks) else ():
            keys = rows[0] if left is None or not len(left) else torch.cat([left, rows[0]])
            for first in range(0, len(keys) - size + 1, size):
                hook(blocks[done], layer, keys[first : first + size].clone(memory_format=torch.contiguous_format), size)
                done += 1
            left = keys[len(keys) // size * size :]
        return heard._replace(epoch=self._epoch, blocks=tuple(blocks))

    def reset(self) -> None:
        if self._room and self._serving():
            self._epoch += 1
            self._policy.reset()

    def attend(
        self,
        policy: SparsePolicy,
        q: torch.Tensor,
        history: History,
        blocks: list[int],
        context: PolicyContext,
        scoring: Scoring,
    ) -> tuple[torch.Tensor, float]:
        """A prefill chunk's attention, and how many pairs of a query and a key each head left out, as a mean."""
        position, size = context.total_kv_len - len(q), self._size
        if isinstance(policy, PatternPolicy) and not policy._overrides("select_blocks"):
            out, pattern = policy._attend(q, position, history, scoring, self._options.prefill_chunk_size)
            return out, 0 if pattern is None else pattern.left_out()
        offered = blocks[: position // size]
        places = choose(policy, offered, context)
        spans: list[Span] = []
        for begin, end in [*((i * size, (i + 1) * size) for i in places), (len(offered) * size, position)]:
            spans.append((spans.pop()[0] if spans and spans[-1][1] == begin else begin, end))
        out = history.attend(q, position, scoring, self._options.prefill_chunk_size, spans)
        return out, (len(offered) - len(places)) * size * len(q)

    def _serving(self) -> bool:
        return all(_latest.get(id(part)) is self for part in self._policy._parts())


def choose(policy: SparsePolicy, blocks: list[int], context: PolicyContext) -> list[int]:
    """The ascending places in the sequence of the blocks that the policy selects."""
    if not blocks:
        return []
    name, answer = f"{type(policy).__name__}.select_blocks", policy.select_blocks(list(blocks), context)
    try:
        chosen = set(map(operator.index, answer.tolist() if isinstance(answer, torch.Tensor) else answer))
    except TypeError:
        raise TypeError(f"{name} returned {answer!r}, and needs to return a list of block ids") from None
    if strangers := chosen.difference(blocks):
        raise ValueError(f"{name} returned block {min(strangers)}, and needs to choose among available_blocks")
    return [place for place, block in enumerate(blocks) if block in chosen]
