"""Choosing drafts for speculative decoding: by looking the latest tokens up in the context, or from an MTP head."""

from collections.abc import Callable

import numpy as np

from sparse_kv.engine.radix_tree import common_prefix

# A long document holds nearly every run of three or four tokens, and seldom goes on as the answer will.
MIN_MATCH, MAX_MATCH = 5, 32
MAX_PLACES = 4096  # that are compared, the latest first
FIRST_DRAFT = 3
# On a GPU a drafted token costs about a quarter of a step, so a draft pays if this share of it is accepted.
WORTHWHILE = 1 / 4
MAX_PAUSE = 128
# A head is trained to look one token ahead, and each further one costs a pass through the output head.
HEAD_DRAFT = 3
# By device, the share of a step that drafting and verifying one of a head's tokens takes: docs/speed.md.
HEAD_COSTS = {"cpu": 0.4, "cuda": WORTHWHILE}
# The chances of a drafted token that are assumed at first, and what a draft's weight shrinks by with each later one.
LOOKUP_CHANCE, HEAD_CHANCE, DECAY = 0.8, 0.7, 0.9
PRIOR_TOKENS = 3


def draft_lengths(most: int) -> list[int]:
    """The lengths that drafts have. They are few, since a GPU keeps a graph for each."""
    return [(1 << bits) - 1 for bits in range(1, most.bit_length())] + [most] * (most > 0)


def cut(draft: list[int], most: int) -> list[int]:
    """Shortens a draft to one of `draft_lengths`."""
    return draft[: max((n for n in draft_lengths(most) if n <= len(draft)), default=0)]


class Backoff:
    """Pauses a source of drafts after each that did not pay, four times longer each time."""

    def __init__(self) -> None:
        self._failures, self.resume_at = 0, 0

    def record(self, paid: bool, output_length: int) -> None:
        self._failures = 0 if paid else self._failures + 1
        self.resume_at = 0 if paid else output_length + min(MAX_PAUSE, 4**self._failures)


class Acceptance:
    """Estimates the chance that a source's next token is accepted, from its latest drafts."""

    def __init__(self, chance: float) -> None:
        self._accepted, self._tried = chance * PRIOR_TOKENS, float(PRIOR_TOKENS)

    def record(self, drafted: int, accepted: int) -> None:
        self._accepted = DECAY * self._accepted + accepted
        self._tried = DECAY * self._tried + min(drafted, accepted + 1)

    def expected(self, drafted: int) -> float:
        """Returns how many tokens of a draft this long are accepted in the mean."""
        return sum((self._accepted / self._tried) ** n for n in range(1, drafted + 1))


class PromptLookup:
    """Drafts for one request: what followed the longest earlier match of its latest tokens.

    Drafts grow while they are accepted.
    """

    def __init__(self, prompt: np.ndarray, most: int) -> None:
        self._most, self._prompt_length = most, len(prompt)
        self._tokens, self._length = prompt, len(prompt)
        self._hashes = np.empty(0, np.uint16)  # of the three tokens that end at each position
        self._limit, self._backoff = FIRST_DRAFT, Backoff()

    def draft(self, output: list[int], room: int) -> list[int]:
        """Returns up to `room` tokens that may follow the prompt and this output."""
        if room < 1 or len(output) < self._backoff.resume_at:
            return []
        self._index(output)
        if (end := self._longest_match()) is None:
            return []
        count = min(room, self._limit)  # a match that is nearer than that is a repetition, which goes on
        return cut(np.resize(self._tokens[end + 1 : self._length][:count], count).tolist(), self._most)

    def record(self, drafted: int, accepted: int, output_length: int) -> None:
        """Takes note of how a draft fared."""
        self._backoff.record(paid := accepted >= WORTHWHILE * drafted, output_length)
        if not paid:
            self._limit = FIRST_DRAFT
        elif accepted == drafted:
            self._limit = min(self._most, max(self._limit, 2 * drafted + 1))

    def _index(self, output: list[int]) -> None:
        """Adds the output's new tokens. The first call copies and hashes the prompt too."""
        known, hashed, self._length = self._length, self._length, self._prompt_length + len(output)
        if self._length > len(self._hashes):
            spare = np.zeros(self._length - known + max(4096, len(output)), np.int32)
            self._tokens, hashed = np.concatenate([self._tokens[:known], spare]), 0
            self._hashes = np.zeros(len(self._tokens), np.uint16)
        self._tokens[known : self._length] = output[known - self._prompt_length :]
        first = max(0, hashed - 2)
        low = self._tokens[first : self._length].astype(np.uint16)
        self._hashes[first + 2 : self._length] = low[:-2] * np.uint16(40503) + low[1:-1] * np.uint16(30011) + low[2:]

    def _longest_match(self) -> int | None:
        """Returns where the longest earlier run ends that equals the latest tokens."""
        tokens, last = self._tokens, self._length - 1
        ends = np.flatnonzero(self._hashes[:last] == self._hashes[last])[-MAX_PLACES:]
        for back in range(min(MAX_MATCH, self._length)):
            longer = ends[(ends >= back) & (tokens[ends - back] == tokens[last - back])]
            if not len(longer):
                return int(ends[-1]) if back >= MIN_MATCH else None
            ends = longer
        return int(ends[-1])


class Drafter:
    """Drafts for one request, at each step from the source that promises the most accepted tokens."""

    def __init__(self, prompt: np.ndarray, most: int, *, head_cost: float | None = None) -> None:
        """`head_cost` is one of HEAD_COSTS, or None without a head."""
        self.most, self._head_cost = most, head_cost or 0.0
        self._lookup = PromptLookup(prompt, most)
        self._looked_up, self._predicted = Acceptance(LOOKUP_CHANCE), Acceptance(HEAD_CHANCE)
        self._head_backoff, self._from_head = Backoff(), False
        self._passed_over: tuple[int, list[int]] = (0, [])  # where in the output the lookup had a draft, and that

    def draft(self, output: list[int], room: int, predict: Callable[[int], list[int]]) -> list[int]:
        """Returns up to `room` tokens that may follow this output. `predict` has the head draft so many."""
        at, unused = self._passed_over
        if seen := min(len(unused), len(output) - at):  # so that a lookup can win again without being verified
            self._looked_up.record(seen, common_prefix(np.array(unused), np.array(output[at:])))
        found = self._lookup.draft(output, room)
        ready = self._head_cost and len(output) >= self._head_backoff.resume_at
        count = len(cut([0] * min(room, HEAD_DRAFT), self.most)) if ready else 0
        self._from_head = self._predicted.expected(count) > self._looked_up.expected(len(found))
        self._passed_over = len(output), found if self._from_head else []
        if self._from_head and not (found := predict(count)):
            self._head_backoff.record(False, len(output))
        return found

    def record(self, drafted: int, accepted: int, output_length: int) -> None:
        """Takes note of how the latest draft fared. A head's single miss is usual, so its recent record decides."""
        if self._from_head:
            self._predicted.record(drafted, accepted)
            paid = max(accepted, self._predicted.expected(drafted)) >= self._head_cost * drafted
            self._head_backoff.record(paid, output_length)
        else:
            self._looked_up.record(drafted, accepted)
            self._lookup.record(drafted, accepted, output_length)
