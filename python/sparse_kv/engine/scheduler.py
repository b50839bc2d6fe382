"""Which requests run, and which of their tokens go through the model in the next step."""

import heapq
import itertools
import logging
from collections.abc import Callable

from sparse_kv.engine.checkpointing import chunk_checkpoints
from sparse_kv.engine.commands import ScheduledChunk
from sparse_kv.engine.memory_plan import LONG_STEPS_FROM
from sparse_kv.engine.prefix_cache import MIN_SHARED, PrefixCache
from sparse_kv.engine.radix_tree import Match, common_prefix
from sparse_kv.engine.request import Request

logger = logging.getLogger("sparse_kv")

# The fewest prompt tokens to which a shortage of GPU memory cuts a step, and the most steps until it doubles again.
MIN_STEP_TOKENS, MAX_PATIENCE = 128, 256
# The most prompt tokens of a step whose log-probabilities are wanted. Each takes a row of logits.
MAX_SCORED_TOKENS = 128
# A long step is at most this part of what has been read, since an interruption loses it.
LONG_STEP_PART = 4


class Scheduler:
    """Starts requests in the order that they came, and fills each step: decodes first, then chunks of prompts.

    A server shares the engine between clients, and sets two attributes. `prompt_tokens` limits the next step's chunks.
    With `turn_steps`, a request that has run for so many steps gives its place in a full batch to one that waits, and
    a request that waits for memory lets later ones pass.
    """

    def __init__(self, cache: PrefixCache, max_tokens: int) -> None:
        self.cache, self.max_tokens, self._usual_tokens = cache, max_tokens, max_tokens
        self._long_tokens = cache.plan.long_step_tokens
        self._patience, self._until_doubling = 2, 0  # in steps that have prompt tokens
        self.waiting: dict[int, Request] = {}
        self.running: dict[int, Request] = {}
        self.prompt_tokens: int | None = None
        self.turn_steps: int | None = None
        self._steps, self._started = 0, dict[int, int]()  # the step at which each running request started
        self._tickets = itertools.count()
        self._queue: list[tuple[int, int]] = []  # a heap of tickets and ids, apart from followers and those passed
        self._passed: list[tuple[int, int]] = []  # they try again when a running request ends
        self._full = False  # the first of those has to wait until a running request ends
        # A waiting request whose next tokens are about to be computed for a running one follows that, its leader.
        self._followers: dict[int, list[tuple[int, int, int]]] = {}  # by leader: shared lengths, tickets and ids
        self._leaders: dict[tuple[int, bytes], Request] = {}  # by where a prompt stands, and its next tokens
        self._leader_keys: dict[int, tuple[int, bytes]] = {}
        self._begun: set[int] = set()  # prompts of which some chunk has been computed

    def add(self, request: Request) -> None:
        self._enqueue(request, next(self._tickets))

    def remove(self, request_id: int) -> None:
        """Drops a request. What has been computed for it stays in the prefix cache."""
        self.waiting.pop(request_id, None)
        self._full = False
        while self._passed:
            heapq.heappush(self._queue, self._passed.pop())
        if (request := self.running.pop(request_id, None)) is not None and request.prefix is not None:
            prefix, request.prefix = request.prefix, None
            request.resumed |= request.computed > request.cached_tokens  # should it start again
            self._begun.discard(request_id)
            del self._started[request_id]
            self._lead(request, None)
            prefix.is_document = not request.max_tokens and request.computed == len(request)
            self.cache.extend(prefix, request.cache_ids(prefix.length, request.computed))
            self.cache.retire(prefix)

    def admit(self, before_match: Callable[[Request], None] = lambda _: None) -> list[Request]:
        """Starts the waiting requests that fit, each from the longest prefix that is cached. Returns them.

        `before_match` may add to the prefix cache what a request is about to look for.
        """
        started = []
        while self._queue and not self._full:
            if (request := self.waiting.get(self._queue[0][1])) is None:
                heapq.heappop(self._queue)
                continue
            crowded = len(self.running) >= self.cache.plan.sequences
            if (overdue := self._overdue() if crowded else None) is None and crowded:
                break
            before_match(request)
            match, matched = self.cache.match(request.reusable)
            if self._follow(request, matched):
                heapq.heappop(self._queue)
            elif overdue is not None:
                if not self._holds_all(request, match):
                    break
                self._preempt(overdue, next(self._tickets))
            elif self._start(request, match, matched):
                heapq.heappop(self._queue)
                started.append(request)
            elif self.turn_steps and any(other.ticket < request.ticket for other in self.running.values()):
                self._passed.append(heapq.heappop(self._queue))  # only while earlier ones run, so its turn comes
            else:
                self._full = True
        return started

    def schedule(self, decode_only: bool = False) -> list[ScheduledChunk]:
        """Chooses a step's tokens. While a prompt takes several steps, half of each goes to the shortest first."""
        if not decode_only and (long := self._long_step()):
            return [long]
        chunks, left = [], self.max_tokens
        for request in [request for request in self.running.values() if request.is_decoding][:left]:
            if self._make_room(request):
                chunks.append(self._chunk(request, 1))
        chunks = [chunk for chunk in chunks if chunk.request_id in self.running]
        left = whole = min(left - len(chunks), self.prompt_tokens or left)
        self._steps, scored = self._steps + 1, MAX_SCORED_TOKENS
        prompts = [] if decode_only else [request for request in self.running.values() if not request.is_decoding]
        counts, share = dict.fromkeys(prompts, 0), left // 2 if self._begun else 0
        for order, room in ((sorted(prompts, key=lambda x: len(x) - x.computed), share), (prompts, left)):
            room = min(room, left)
            for request in order:
                rest = len(request) - request.computed - counts[request]
                count = min(room, rest, scored if request.unscored else rest)
                if count < rest <= whole and left < whole and self.turn_steps and not self._begun:
                    continue  # a later step holds it uncut, so its answer does not depend on the others
                counts[request], room, left = counts[request] + count, room - count, left - count
                scored -= count if request.unscored else 0
        chunks += [self._chunk(request, count) for request, count in counts.items() if count]
        return chunks

    def shorten_steps(self, chunks: list[ScheduledChunk]) -> bool:
        """Halves the steps for a while, after these chunks ran out of GPU memory. False if they are too short."""
        half = sum(len(chunk.token_ids) for chunk in chunks if not chunk.is_decode) // 2
        if chunks[0].chunk:
            self._long_tokens = half
        elif half >= MIN_STEP_TOKENS:
            self._until_doubling = self._patience = min(MAX_PATIENCE, 2 * self._patience)
            self.max_tokens = half
            logger.warning("GPU memory has run short, so steps now have at most %d tokens.", half)
        return half >= MIN_STEP_TOKENS

    def lengthen_steps(self) -> None:
        """Counts a step of prompt tokens that fitted. After enough of those, shortened steps double at each."""
        self._until_doubling -= 1
        if self._until_doubling == 0:
            self.max_tokens = min(self._usual_tokens, 2 * self.max_tokens)
            self._until_doubling = int(self.max_tokens < self._usual_tokens)

    def draft_room(self, request: Request) -> int:
        """How many tokens a decode may draft: within its answer's length and its blocks, and short of a checkpoint."""
        assert request.prefix is not None
        plan, end = self.cache.plan, len(request)
        room = min(request.max_tokens - len(request.output) - 1, len(request.prefix.blocks) * plan.block_size - end)
        if plan.checkpoint_interval:
            room = min(room, -end % plan.checkpoint_interval - 1)
        return min(room, self.max_tokens // len(self.running) - 1)

    def update(self, request: Request, computed: int, checkpoints: tuple[int, ...]) -> None:
        """Records that a request's sequence has reached `computed` tokens. Call it before appending a new token."""
        assert request.prefix is not None
        decoded, request.computed = request.is_decoding, computed
        if decoded and not checkpoints:  # the index hears of generated tokens in one go
            return
        self.cache.extend(request.prefix, request.cache_ids(request.prefix.length, computed), checkpoints)
        if computed < len(request):
            self._begun.add(request.id)
        else:
            self._begun.discard(request.id)
        self._lead(request, max(computed, request.matched_tokens))

    def _long_step(self) -> ScheduledChunk | None:
        """Returns many chunks' worth of a long prompt that is alone, which go through one layer before the next."""
        usual = self._usual_tokens
        if len(self.running) != 1 or self.waiting or self.prompt_tokens or self.max_tokens < usual:
            return None
        (request,) = self.running.values()
        if request.computed < LONG_STEPS_FROM * usual or request.unscored:
            return None
        part = 1 << (request.computed // LONG_STEP_PART).bit_length() - 1
        if (count := min(self._long_tokens, part, len(request) - request.computed)) <= usual:
            return None
        self.cache.gpu.retain_within(self.cache.plan.gpu_retained_bytes)
        self._steps += 1
        return self._chunk(request, count)._replace(chunk=usual)

    def _chunk(self, request: Request, count: int) -> ScheduledChunk:
        assert request.prefix is not None
        past, end, interval = request.computed, request.computed + count, self.cache.plan.checkpoint_interval
        ids, prefix = request.tokens(past, end).tolist(), request.prefix
        whole = (past, end) == (request.cached_tokens, len(request)) and request.max_tokens > 0
        edges = itertools.pairwise([*range(past, end, self._usual_tokens), end] if interval else ())
        return ScheduledChunk(
            request.id,
            prefix.id,
            ids,
            past,
            len(request.prompt),
            request.is_decoding,
            prefix.blocks,
            tuple(at for span in edges for at in chunk_checkpoints(request, *span, interval)),
            is_whole=whole and (count > 1 or not self._comes_again(request)),
            num_cached_tokens=request.cached_tokens,
        )

    def _comes_again(self, request: Request) -> bool:
        """Whether a prompt's last token is cached too. It then stays dense, to answer as it did the first time."""
        return request.was_on_disk or self.cache.match(request.cache_ids(0, len(request)))[1] == len(request)

    def _make_room(self, request: Request) -> bool:
        """Gets a decode its block, preempting the latest requests that reserved none. The oldest always goes on."""
        while request.prefix is not None and not self.cache.grow(request.prefix, len(request)):
            victim = self.running[max(number for number, each in self.running.items() if not each.reserve)]
            self._preempt(victim, victim.ticket)
        return request.prefix is not None

    def _enqueue(self, request: Request, ticket: int) -> None:
        self.waiting[request.id], request.ticket = request, ticket
        heapq.heappush(self._queue, (ticket, request.id))

    def _preempt(self, request: Request, ticket: int) -> None:
        """Sends a running request back to the queue. It goes on from what is then still cached."""
        self.remove(request.id)
        self._enqueue(request, ticket)

    def _start(self, request: Request, match: Match, matched: int) -> bool:
        """Starts a request from a match, unless running ones hold the memory that it needs."""
        if (prefix := self.cache.open(match, request.reserved_tokens)) is None:
            return False
        if not request.resumed:
            request.cached_tokens, request.matched_tokens = match.length, matched
        if matched >= match.length + MIN_SHARED:  # others may part ways with a prefix here too
            request.boundaries.add(matched)
        request.prefix, request.computed = prefix, match.length
        self.running[request.id], self._started[request.id] = self.waiting.pop(request.id), self._steps
        self._lead(request, matched)
        return True

    def _overdue(self) -> Request | None:
        """The request that has run for the longest, if it has had its turn."""
        first = next(iter(self.running.values()))
        return first if self.turn_steps and self._steps - self._started[first.id] >= self.turn_steps else None

    def _holds_all(self, request: Request, match: Match) -> bool:
        """Whether a request can start without evicting the preempted ones, which would then evict it in turn."""
        paused = [len(x) - x.cached_tokens for x in self.waiting.values() if x.resumed and x is not request]
        return sum(map(self.cache.plan.blocks_for, [*paused, len(request) - match.length])) <= self.cache.spare_blocks

    def _follow(self, request: Request, matched: int) -> bool:
        """Makes a request wait for a running prompt that is about to give it more to share."""
        tokens = request.reusable
        leader = self._leaders.get((matched, tokens[matched : matched + MIN_SHARED].tobytes()))
        if leader is None:
            return False
        shared = common_prefix(tokens, leader.cache_ids(0, len(leader.prompt)))
        if shared < matched + MIN_SHARED:
            return False
        leader.boundaries.add(shared)
        heapq.heappush(self._followers.setdefault(leader.id, []), (shared, request.ticket, request.id))
        return True

    def _lead(self, request: Request, position: int | None) -> None:
        """Lists a prompt's next tokens from `position` for others to follow, and lets those go that have theirs."""
        if self._leaders.get(key := self._leader_keys.pop(request.id, (0, b""))) is request:
            del self._leaders[key]
        if position is not None and position + MIN_SHARED <= len(request.prompt):
            key = self._leader_keys[request.id] = position, request.cache_ids(position, position + MIN_SHARED).tobytes()
            self._leaders[key] = request
        followers = self._followers.pop(request.id, [])
        while followers and (position is None or followers[0][0] <= request.computed):
            heapq.heappush(self._queue, heapq.heappop(followers)[1:])
            self._full = False
        if followers:
            self._followers[request.id] = followers
