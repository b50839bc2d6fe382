"""Counting the host's blocks. The store allocates them; this decides who may have how many, and who shares."""

import itertools
from collections import Counter, deque

from sparse_kv.engine.orders import Keep, Open
from sparse_kv.engine.request import Request

# A shorter prefix is not worth copying its block for.
LEAST_SHARED = 64


class Blocks:
    """A request is given all the blocks that it could need when it starts, so none is ever preempted.

    Prefixes are shared in multiples of `grain` tokens. Whole blocks are held in common, and the store copies the rest.
    """

    def __init__(self, count: int, size: int, grain: int) -> None:
        self.count, self.size, self._grain = count, size, grain
        self.edits: deque[Open | Keep] = deque()  # that the runners have yet to make
        self._running: dict[int, Request] = {}
        self._finished: dict[int, Request] = {}  # kept for their prefixes, least recently used first
        self._holders, self._running_holders = Counter[int](), Counter[int]()
        self._names = itertools.count()

    def needed(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def coming(self, request: Request) -> bool:
        """Whether a prompt that is still being read will soon give this one more to share."""
        unread = [other for other in self._running.values() if other.stored < other.prompt_length]
        soon = max((self._shared(request, other, other.prompt_length) for other in unread), default=0)
        return soon > 0 and soon >= self._source(request)[1] + LEAST_SHARED

    def open(self, request: Request) -> bool:
        """False if the request has to wait for running ones to finish."""
        source, length = self._source(request)
        shared = source.blocks[: length // self.size] if source else []
        fresh = self.needed(request.most_stored) - len(shared)
        if (
            len(self._running_holders) + sum(block not in self._running_holders for block in shared) + fresh
            > self.count
        ):
            return False
        request.stored, request.blocks = length, shared + list(itertools.islice(self._names, fresh))
        self._running[request.id] = request
        self._holders.update(request.blocks)
        self._running_holders.update(request.blocks)
        self.edits.append(Open(request.id, source.id if source else None, length))
        if source and source.id in self._finished:
            self._finished[source.id] = self._finished.pop(source.id)
        while (excess := len(self._holders) - self.count) > 0:
            oldest = next(iter(self._finished.values()))
            self._keep(oldest, (len(oldest.blocks) - excess) * self.size)
        return True

    def close(self, request: Request) -> None:
        self._finished[request.id] = self._running.pop(request.id)
        _release(self._running_holders, request.blocks)
        self._keep(request, request.stored // self._grain * self._grain)

    def _keep(self, request: Request, length: int) -> None:
        request.stored = length if length >= LEAST_SHARED else 0
        kept = self.needed(request.stored)
        request.blocks, dropped = request.blocks[:kept], request.blocks[kept:]
        self.edits.append(Keep(request.id, request.stored, _release(self._holders, dropped)))
        if not request.stored:
            del self._finished[request.id]

    def _source(self, request: Request) -> tuple[Request | None, int]:
        others = itertools.chain(self._running.values(), reversed(self._finished.values()))
        lengths = ((other, self._shared(request, other, other.stored)) for other in others)
        source, length = max(lengths, key=lambda pair: pair[1], default=(None, 0))
        return source if length else None, length

    def _shared(self, request: Request, other: Request, most: int) -> int:
        """The prompt's last token always goes through the model, for its logits."""
        if request.tokens[:LEAST_SHARED] != other.tokens[:LEAST_SHARED]:
            return 0
        length = request.common_prefix(other, min(most, request.prompt_length - 1)) // self._grain * self._grain
        return length if length >= LEAST_SHARED else 0


def _release(holders: Counter[int], blocks: list[int]) -> list[int]:
    """Returns those that have no holder left."""
    holders.subtract(blocks)
    unheld = [block for block in blocks if not holders[block]]
    for block in unheld:
        del holders[block]
    return unheld
