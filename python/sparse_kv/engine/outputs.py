"""What the engine reports of a request."""

from dataclasses import dataclass, field
from typing import NamedTuple

from sparse_kv.cache.usage import AttentionUsage


class TokenLogprobs(NamedTuple):
    """The log-probability of a token, and the likeliest tokens with theirs."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass
class RequestOutput:
    """What one step did for one request. While its prompt is being computed, there are no new tokens."""

    request_id: int
    token_ids: list[int] = field(default_factory=list)  # the new ones, with the one that ends the answer
    text: str = ""  # the new text: whole characters, and never an end token or any part of a stop string
    logprobs: list[TokenLogprobs] | None = None  # of the new tokens, if they were asked for
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)  # of the prompt's next tokens, from its second
    finish_reason: str | None = None  # "stop", "length" or "error"
    stop_string: str | None = None
    error: Exception | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, that came from memory or from disk
    matched_tokens: int = 0  # where the prompt parts from the nearest cached prefix
    computed_tokens: int = 0
    prefill_tokens: int = 0  # of the prompt, that this step computed
    usage: AttentionUsage | None = None  # in the last output
