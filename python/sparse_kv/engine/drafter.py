"""Drafting tokens for speculative decoding, by looking the latest ones up in the context."""

import numpy as np

# A long document holds nearly every run of three or four tokens, and seldom goes on as the answer will.
MIN_MATCH, MAX_MATCH = 5, 32
MAX_PLACES = 4096  # that are compared, the latest first
FIRST_DRAFT = 3
# On a GPU a drafted token costs about a quarter of a step, so a draft pays if this share of it is accepted.
WORTHWHILE = 1 / 4
MAX_PAUSE = 128


def draft_lengths(most: int) -> list[int]:
    """The lengths that drafts have. They are few, since a GPU keeps a graph for each."""
    return [(1 << bits) - 1 for bits in range(1, most.bit_length())] + [most] * (most > 0)


class PromptLookup:
    """Drafts for one request: what followed the longest earlier match of its latest tokens.

    Drafts grow while they are accepted. After one that did not pay there is a pause, four times longer each time.
    """

    def __init__(self, prompt: np.ndarray, most: int) -> None:
        self._most, self._prompt_length = most, len(prompt)
        self._tokens, self._length = prompt, len(prompt)
        self._hashes = np.empty(0, np.uint16)  # of the three tokens that end at each position
        self._limit, self._failures, self._resume_at = FIRST_DRAFT, 0, 0

    def draft(self, output: list[int], room: int) -> list[int]:
        """Returns up to `room` tokens that may follow the prompt and this output."""
        if room < 1 or len(output) < self._resume_at:
            return []
        self._index(output)
        if (end := self._longest_match()) is None:
            return []
        count = min(room, self._limit)  # a match that is nearer than that is a repetition, which goes on
        return self.cut(np.resize(self._tokens[end + 1 : self._length][:count], count).tolist())

    def cut(self, draft: list[int]) -> list[int]:
        """Shortens a draft to one of `draft_lengths`."""
        return draft[: max((n for n in draft_lengths(self._most) if n <= len(draft)), default=0)]

    def record(self, drafted: int, accepted: int, output_length: int) -> None:
        """Takes note of how a draft fared."""
        if accepted < WORTHWHILE * drafted:
            self._limit, self._failures = FIRST_DRAFT, self._failures + 1
            self._resume_at = output_length + min(MAX_PAUSE, 4**self._failures)
            return
        self._failures = 0
        if accepted == drafted:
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
