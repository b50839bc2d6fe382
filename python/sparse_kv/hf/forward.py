"""Calling a model with a cache, on any supported transformers."""

import functools
import inspect
from typing import Any

import torch
from transformers.masking_utils import create_causal_mask


@functools.cache
def cache_keyword() -> str:
    """Newer releases warn on `past_key_values`, and older ones silently ignore `cache`."""
    return "cache" if "cache" in inspect.signature(create_causal_mask).parameters else "past_key_values"


@torch.no_grad()
def last_logits(model: Any, cache: Any, ids: torch.Tensor, **inputs: Any) -> torch.Tensor:
    """Feeds [batch, tokens] and returns the last position's logits, [batch, vocabulary]."""
    output = model(input_ids=ids, use_cache=True, logits_to_keep=1, **{cache_keyword(): cache}, **inputs)
    return output.logits[:, -1]  # type: ignore[no-any-return]
