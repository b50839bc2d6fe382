"""One prompt on its way through the engine."""

import random
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sparse_kv.engine.orders import Chunk
from sparse_kv.engine.sampling import Draw, SamplingParams


class Request:
    def __init__(self, number: int, prompt: Sequence[int], params: SamplingParams) -> None:
        self.id, self.params = number, params
        self.tokens, self.prompt_length = array("i", prompt), len(prompt)
        self.stored = 0  # tokens in the cache
        self.blocks: list[int] = []
        self.on_token: Callable[[int], Any] | None = None
        seed = int(torch.randint(2**62, ())) if params.seed is None and params.temperature else params.seed
        self._random = random.Random((seed or 0) % 2**64)
        self._uniform = self._random.random()

    @property
    def completion(self) -> list[int]:
        return self.tokens[self.prompt_length :].tolist()

    @property
    def most_stored(self) -> int:
        """The last token generated never goes through the model."""
        return self.prompt_length + self.params.max_tokens - 1

    def chunk(self, most: int) -> Chunk:
        end = min(len(self.tokens), self.stored + most)
        draw = Draw(self.params.temperature, self.params.top_p, self._uniform) if end == len(self.tokens) else None
        return Chunk(
            self.id, self.tokens[self.stored : end].tolist(), self.stored, self.prompt_length, self.blocks, draw
        )

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self._uniform = self._random.random()

    def common_prefix(self, other: "Request", most: int) -> int:
        """By bisection, since slices compare far faster than a loop over tokens."""
        low, high = 0, min(most, len(self.tokens), len(other.tokens))
        while low < high:
            middle = min((low + high + 1) // 2, 2 * low + 64)
            same = self.tokens[low:middle] == other.tokens[low:middle]
            low, high = (middle, high) if same else (low, middle - 1)
        return low
