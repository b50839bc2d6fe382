"""How long a model's context is, and extending it by YaRN."""

import copy
from typing import Any

from sparse_kv.core import checks
from sparse_kv.models.spec import refusal


def context_length(config: Any) -> int:
    """Returns the most tokens that a config allows. With YaRN, many leave `max_position_embeddings` as it was."""
    text = config.get_text_config(decoder=True)
    own, rope = getattr(text, "max_position_embeddings", None), getattr(text, "rope_parameters", None) or {}
    if own and rope.get("rope_type") == "yarn" and rope.get("original_max_position_embeddings", own) == own:
        own = int(own * max(1, rope.get("factor") or 1))
    return min(own or checks.MAX_TOKENS, checks.MAX_TOKENS)


def extended(config: Any, tokens: int, original: int | None = None) -> Any:
    """Returns a copy of a config whose rotary embedding YaRN stretches to this many tokens.

    It stretches from `original` tokens, or else from the length that the config gives.
    """
    config = copy.deepcopy(config)
    text = config.get_text_config(decoder=True)
    rope = getattr(text, "rope_parameters", None) or {}
    rope = rope.get("full_attention") or rope  # layers with a sliding window never look further
    if (kind := rope.get("rope_type")) not in ("default", "yarn"):
        has = f"its rotary embedding is scaled by {kind} already" if kind else "it has no rotary embedding"
        raise refusal(config.model_type, f"{has}, so --context can be at most {context_length(config):,}")
    original = original or (rope.get("original_max_position_embeddings") if kind == "yarn" else None)
    original = original or text.max_position_embeddings
    rope.update(rope_type="yarn", factor=tokens / original, original_max_position_embeddings=original)
    text.max_position_embeddings = tokens
    return config
