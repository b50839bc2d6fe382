"""One prompt on its way through the engine."""

import hashlib
import random
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import torch

from sparse_kv.engine.detokenizer import Detokenizer
from sparse_kv.engine.drafter import Drafter
from sparse_kv.engine.sampling import SamplingMetadata, SamplingParams

if TYPE_CHECKING:
    from sparse_kv.engine.prefix_cache import Prefix

SALTED_TOKENS = 16  # enough to hold a hash that no two salts share


class CacheSalt(NamedTuple):
    """Keeps a request's prefixes apart from those under another salt, or none, after the first `shared` tokens."""

    text: str
    shared: int = 0

    def applied(self, tokens: np.ndarray, begin: int) -> np.ndarray:
        """Returns the tokens from `begin` on, with the salt's hash in those that follow the shared ones.

        Those become negative, so they equal no plain token. Under one salt, different tokens stay different.
        """
        places = np.arange(max(begin, self.shared), min(begin + len(tokens), self.shared + SALTED_TOKENS))
        digest = hashlib.shake_256(self.text.encode(errors="surrogatepass")).digest(4 * SALTED_TOKENS)
        salted = tokens.copy()
        salted[places - begin] ^= np.frombuffer(digest, "<i4")[places - self.shared] | np.int32(-(2**31))
        return salted


class SavedPrefix(NamedTuple):
    """A saved cache that has a prompt's first tokens."""

    path: str
    length: int


class ContextLengthError(ValueError):
    """A prompt that does not fit in the context, with the answer that it asks for."""

    def __init__(self, message: str, prompt_tokens: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.prompt_tokens, self.limit = prompt_tokens, limit


class Constraint(Protocol):
    """Restricts what a request may generate. An exception from it fails that request alone."""

    def allowed(self) -> np.ndarray | None:
        """The tokens that may come next, bool [vocabulary], or None for any. A retried step asks again."""

    def advance(self, token_id: int) -> None:
        """Takes the token that was chosen."""

    def fork(self) -> "Constraint":
        """A copy to take through a draft, which may be rejected."""


class Request:
    """A prompt, the tokens generated after it, and how far the engine has come with them."""

    def __init__(
        self,
        request_id: int,
        prompt: np.ndarray,
        params: SamplingParams,
        max_tokens: int,
        *,
        reserve: bool = True,
        boundaries: Iterable[int] = (),
        max_cached: int | None = None,
        salt: CacheSalt | None = None,
        saved: SavedPrefix | None = None,
        prompt_logprobs: bool = False,
        constraint: Constraint | None = None,
        detokenizer: Detokenizer | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        self.id, self.params, self.prompt, self.output = request_id, params, prompt, list[int]()
        self.max_tokens = max_tokens  # 0 only computes the prompt, and keeps it as a document
        self.reserve = reserve  # it starts only with the blocks for all its tokens
        self.boundaries = set(boundaries)  # lengths at which a hybrid model takes a checkpoint
        self.max_cached = max_cached  # the most tokens to reuse
        self.salt = salt
        self.saved = saved  # loaded when the request starts, if its tokens have been evicted
        self.unscored = len(prompt) - 1 if prompt_logprobs else 0  # last tokens of the prompt that lack their logprobs
        self.ticket = request_id  # its place in the queue
        self.constraint, self.detokenizer, self.drafter = constraint, detokenizer, drafter
        self.prefix: Prefix | None = None  # while it runs
        self.computed = 0  # tokens in its sequence
        self.cached_tokens = self.matched_tokens = 0
        self.resumed = False  # it has been preempted, after a step of its own
        self.was_on_disk = False  # the cached tokens came from the disk tier
        seed = int(torch.randint(2**62, ())) if params.seed is None and params.temperature else params.seed
        self._random = random.Random((seed or 0) % 2**64)
        self._uniforms = deque([self._random.random()])  # one for each token to come, whether or not it is drafted
        self._counts = Counter[int]()
        self._prompt_set = np.unique(prompt) if params.repetition_penalty != 1 else None

    def __len__(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def is_decoding(self) -> bool:
        """Whether all but its latest generated token have been computed."""
        return bool(self.output) and self.computed == len(self) - 1

    @property
    def reserved_tokens(self) -> int:
        """The tokens that it needs blocks for, to start. The last one generated never goes through the model."""
        return len(self.prompt) + max(0, self.max_tokens - 1) if self.reserve else len(self)

    @property
    def reusable(self) -> np.ndarray:
        """The `cache_ids` that may come from a prefix. A token goes through the model if its logits are needed."""
        end = len(self) - bool(self.max_tokens) - self.unscored
        return self.cache_ids(0, end if self.max_cached is None or self.computed else min(end, self.max_cached))

    def cache_ids(self, begin: int, end: int) -> np.ndarray:
        """Returns tokens as the prefix cache and the disk tier know them: salted, if the request has a salt."""
        return self.salt.applied(self.tokens(begin, end), begin) if self.salt else self.tokens(begin, end)

    def tokens(self, begin: int, end: int) -> np.ndarray:
        if end <= (size := len(self.prompt)):
            return self.prompt[begin:end]
        return np.concatenate([self.prompt[begin:], np.array(self.output[max(0, begin - size) : end - size], np.int32)])

    def scoring_metadata(self, end: int) -> list[SamplingMetadata]:
        """Asks for the log-probability of each unscored token of the prompt that a chunk up to `end` predicts."""
        tokens = self.prompt[len(self.prompt) - self.unscored : end + 1].tolist()
        params = SamplingParams(temperature=0, logprobs=self.params.logprobs or 0)
        return [SamplingMetadata(params, 0.0, given=token) for token in tokens]

    def sampling_metadata(self, draft: Sequence[int] = ()) -> list[SamplingMetadata]:
        """What decides the next token, and the one after each drafted token that the constraint allows."""
        constraint, counts = self.constraint, self._counts
        allowed = None if constraint is None else constraint.allowed()
        each = [SamplingMetadata(self.params, self._uniforms[0], counts, self._prompt_set, allowed)]
        self._uniforms.extend(self._random.random() for _ in range(len(draft) + 1 - len(self._uniforms)))
        constraint = constraint.fork() if constraint is not None and draft else None
        for index, token in enumerate(draft, 1):
            if allowed is not None and not allowed[token]:
                break
            try:
                if constraint is not None:
                    constraint.advance(token)
                    allowed = constraint.allowed()
            except Exception:  # it comes again if the answer really goes this way
                break
            counts = counts + Counter([token]) if self.params.penalizes else counts
            each.append(SamplingMetadata(self.params, self._uniforms[index], counts, self._prompt_set, allowed))
        return each

    def append(self, token_id: int) -> None:
        self.output.append(token_id)
        self._uniforms.append(self._random.random())
        self._uniforms.popleft()
        if self.params.penalizes:
            self._counts[token_id] += 1
