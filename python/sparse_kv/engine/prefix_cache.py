"""Who holds the host's blocks: running sequences, and retired ones that are kept for their prefixes.

Nothing here touches a tensor. The workers follow through `commands`.
"""

import heapq
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from sparse_kv.engine.commands import Command, DropCheckpoint, Fork, Retire, Trim
from sparse_kv.engine.gpu_budget import GpuBudget
from sparse_kv.engine.memory_plan import MemoryPlan
from sparse_kv.engine.radix_tree import Match, RadixTree

# A shorter prefix is not worth copying its block for.
MIN_SHARED = 64
# The checkpoints that a sequence may have off the regular grid: where prompts and messages end, or prefixes part.
MAX_BOUNDARY_CHECKPOINTS = 8
# At about this position, a token's attention costs as much as the rest of the model.
ATTENTION_BREAK_EVEN = 16384


@dataclass(eq=False)
class Prefix:
    """The scheduler's record of one sequence."""

    id: int
    length: int  # tokens that have been computed
    blocks: list[int]  # whole ones are held in common with the sequence that this was forked from
    checkpoints: dict[int, int] = field(default_factory=dict)  # by length, a name that forks have in common
    running: bool = True
    is_document: bool = False  # a document that the user has loaded: it is shared at any length, and never replaced
    savable: bool = True  # nothing but this engine's weights and settings has shaped it
    hidden: bool = False  # other weights have computed it, so it is neither shared nor kept
    last_used: float = 0.0  # on the cache's clock
    priority: float = 0.0


class PrefixCache:
    """Counts blocks and checkpoints within a MemoryPlan, finds shared prefixes, and evicts.

    Eviction is GreedyDual: a retired sequence ranks by the clock at its last use, plus what it would cost to compute
    the tokens that it alone has. The lowest goes, and the clock moves up to its rank. So a long document outlasts
    thousands of small requests, though not for ever.
    """

    def __init__(self, plan: MemoryPlan, gpu_state_bytes: Callable[[int], int] = lambda tokens: 0) -> None:
        """`gpu_state_bytes` gives the GPU memory of a sequence of some length."""
        self.plan = plan
        self.commands: deque[Command] = deque()  # that the workers have yet to carry out
        self.prefixes: dict[int, Prefix] = {}
        self._tree = RadixTree()
        self.gpu = GpuBudget(plan.gpu_state_budget, gpu_state_bytes, self._tree, self.commands)
        self._blocks, self._running_blocks, self._checkpoints = Counter[int](), Counter[int](), Counter[int]()
        self._ids, self._names = itertools.count(), itertools.count()
        self._heap: list[tuple[float, int]] = []  # priorities and ids, of which some are out of date
        self._clock = 0.0

    @property
    def spare_blocks(self) -> int:
        """The blocks that no running sequence holds."""
        return self.plan.host_blocks - len(self._running_blocks)

    def match(self, tokens: np.ndarray) -> tuple[Match, int]:
        """Finds the longest prefix that can be reused. Also returns how many tokens any sequence has in common."""
        longest, marked = self._tree.match(tokens)
        # Only a document has a checkpoint before MIN_SHARED tokens.
        anywhere = not self.plan.checkpoint_interval and longest.length >= MIN_SHARED
        return longest if anywhere else marked, longest.length

    def open(self, match: Match, tokens: int) -> Prefix | None:
        """Starts a sequence from a match, with blocks for `tokens`. Returns None if running ones must end first."""
        source = None if match.key is None else self.prefixes[match.key]
        shared = source.blocks[: match.length // self.plan.block_size] if source else []
        taken = sum(block not in self._running_blocks for block in shared)
        fresh = self.plan.blocks_for(tokens) - len(shared)
        if taken + fresh > self.spare_blocks or not self.gpu.fits(tokens):
            return None
        prefix = Prefix(next(self._ids), match.length, shared)
        self.prefixes[prefix.id] = prefix
        self._tree.add(prefix.id, match)
        self._blocks.update(shared)
        self._running_blocks.update(shared)
        self.commands.append(Fork(prefix.id, match.key, match.length))
        self.gpu.start(prefix.id, tokens)
        if source:
            prefix.checkpoints = {at: name for at, name in source.checkpoints.items() if at <= match.length}
            prefix.savable = source.savable
            self._checkpoints.update(prefix.checkpoints.values())
            self._touch(source)
        self.grow(prefix, tokens)
        return prefix

    def grow(self, prefix: Prefix, tokens: int) -> bool:
        """Gives a running sequence blocks for `tokens`, evicting as needed. False if running ones hold too many."""
        fresh = self.plan.blocks_for(tokens) - len(prefix.blocks)
        if fresh > self.spare_blocks:
            return False
        if fresh > 0:
            names = list(itertools.islice(self._names, fresh))
            prefix.blocks = prefix.blocks + names
            self._blocks.update(names)
            self._running_blocks.update(names)
            self._evict()
        return True

    def extend(self, prefix: Prefix, tokens: np.ndarray, checkpoints: Iterable[int] = ()) -> None:
        """Records that a running sequence has computed more tokens, and taken checkpoints at these lengths."""
        if prefix.hidden:
            self.commands.extend(DropCheckpoint(prefix.id, length) for length in checkpoints)
            return
        self._tree.extend(prefix.id, tokens)
        prefix.length += len(tokens)
        for length in checkpoints:
            self._add_checkpoint(prefix, length)
        self._evict()
        # The one that is closest to the checkpoint before it saves the least. The latest are the likeliest to be used.
        grid, lengths = self.plan.checkpoint_interval or 1, sorted(prefix.checkpoints)
        gaps = sorted((at - before, at) for before, at in itertools.pairwise([0, *lengths[:-3]]))
        excess = sum(at % grid > 0 for at in lengths) - MAX_BOUNDARY_CHECKPOINTS
        for _, at in gaps:
            if (excess > 0 and at % grid) or len(self._checkpoints) > self.plan.checkpoints:
                excess -= at % grid > 0
                self._tree.mark(prefix.id, at, present=False)
                _release(self._checkpoints, [prefix.checkpoints.pop(at)])
                self.commands.append(DropCheckpoint(prefix.id, at))

    def retire(self, prefix: Prefix) -> None:
        """Ends a running sequence, and keeps it as a prefix unless that adds nothing."""
        prefix.running = False
        _release(self._running_blocks, prefix.blocks)
        self.gpu.retire(prefix.id, prefix.length)
        if not prefix.length or (prefix.length < MIN_SHARED and not prefix.is_document):
            return self._trim(prefix, 0)
        if self.plan.checkpoint_interval or prefix.is_document:
            self.commands.append(Retire(prefix.id, rows=prefix.is_document))
            self._add_checkpoint(prefix, prefix.length)
        self._trim(prefix, prefix.length)
        for other in [*(self.prefixes[key] for key in self._tree.prefixes(prefix.id)), prefix]:
            # A document is replaced only by itself, and any other sequence by one that can go on from its end.
            same = prefix.is_document and other.length == prefix.length
            replaced = other is not prefix and (same if other.is_document else other.length in prefix.checkpoints)
            if not other.running and (replaced or self._adds_nothing(other)):
                if (heir := self._tree.closest(other.id).key) is not None:
                    self.gpu.hand_over(other.id, heir, other.length)
                    self._touch(self.prefixes[heir])
                self._trim(other, 0)
        if prefix.id in self.prefixes:
            self._touch(prefix)
        self._evict()

    def clear(self, hide_running: bool = False) -> None:
        """Drops every retired sequence. With `hide_running`, the running ones are never shared or kept either."""
        for prefix in list(self.prefixes.values()):
            if not prefix.running:
                self._trim(prefix, 0)
            elif hide_running:
                self._tree.truncate(prefix.id, 0)
                self._tree.add(prefix.id, Match())
                _release(self._checkpoints, list(prefix.checkpoints.values()))
                prefix.hidden, prefix.savable, prefix.length, prefix.checkpoints = True, False, 0, {}

    def evict_idle(self, blocks: int) -> None:
        """Frees up to so many of the blocks that only retired sequences hold."""
        self._evict(max(len(self._running_blocks), len(self._blocks) - blocks))

    def _adds_nothing(self, prefix: Prefix) -> bool:
        if prefix.is_document or self._tree.closest(prefix.id).length < prefix.length:
            return False
        return not (self.plan.checkpoint_interval and self._tree.has_own_marks(prefix.id))

    def _add_checkpoint(self, prefix: Prefix, length: int) -> None:
        if length not in prefix.checkpoints:
            prefix.checkpoints[length] = name = next(self._names)
            self._checkpoints[name] += 1
            self._tree.mark(prefix.id, length)

    def _priority(self, prefix: Prefix) -> float:
        begin, end = self._tree.closest(prefix.id).length, prefix.length
        return prefix.last_used + (end - begin) * (1 + (begin + end) / (2 * ATTENTION_BREAK_EVEN))

    def _touch(self, prefix: Prefix) -> None:
        prefix.last_used = self._clock
        if not prefix.running:
            self._enqueue(prefix, self._priority(prefix))

    def _enqueue(self, prefix: Prefix, priority: float) -> None:
        prefix.priority = priority
        heapq.heappush(self._heap, (priority, prefix.id))
        if len(self._heap) > 2 * len(self.prefixes) + 64:
            self._heap = sorted((each.priority, each.id) for each in self.prefixes.values() if not each.running)

    def _evict(self, most_blocks: int | None = None) -> None:
        """Trims the lowest in rank until blocks and checkpoints fit, or only running sequences are left."""
        while self._heap:
            blocks = len(self._blocks) - (self.plan.host_blocks if most_blocks is None else most_blocks)
            if blocks <= 0 and len(self._checkpoints) <= self.plan.checkpoints:
                return
            priority, key = heapq.heappop(self._heap)
            if (victim := self.prefixes.get(key)) is None or victim.priority != priority:
                continue
            if (now := self._priority(victim)) > priority:  # others that shared its tokens have gone
                self._enqueue(victim, now)
                continue
            self._clock = max(self._clock, priority)
            length = (len(victim.blocks) - blocks) * self.plan.block_size if blocks > 0 else victim.length - 1
            if self.plan.checkpoint_interval or blocks <= 0:
                length = max((at for at in victim.checkpoints if at <= length), default=0)
            self._trim(victim, length if length > max(MIN_SHARED, self._tree.closest(key).length) else 0)
            if key in self.prefixes:
                self._enqueue(victim, priority)

    def _trim(self, prefix: Prefix, length: int) -> None:
        kept = self.plan.blocks_for(length)
        prefix.blocks, dropped = prefix.blocks[:kept], prefix.blocks[kept:]
        _release(self._checkpoints, [prefix.checkpoints.pop(at) for at in list(prefix.checkpoints) if at > length])
        self.commands.append(Trim(prefix.id, length, _release(self._blocks, dropped)))
        self._tree.truncate(prefix.id, length)
        prefix.length = length
        if not length:
            self.gpu.forget(prefix.id)
            del self.prefixes[prefix.id]


def _release(holders: Counter[int], names: list[int]) -> list[int]:
    """Takes one holder from each name, and returns those that have none left."""
    holders.subtract(names)
    unheld = [name for name in names if not holders[name]]
    for name in unheld:
        del holders[name]
    return unheld
