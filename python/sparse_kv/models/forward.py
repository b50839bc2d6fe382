"""Calling a model with a cache, on any supported transformers."""

import functools
import inspect
from typing import Any

import torch
from transformers.masking_utils import create_causal_mask

from sparse_kv.models.spec import ModelSpec

# Tokens through the model at a time: few enough for the CPU's caches, or enough to fill a GPU.
CHUNKS = {"cpu": 1024, "cuda": 8192}


@functools.cache
def cache_keyword() -> str:
    """Returns the keyword for a model's cache. Newer releases warn on `past_key_values`; 5.17 ignores `cache`."""
    return "cache" if "cache" in inspect.signature(create_causal_mask).parameters else "past_key_values"


def chunk_edges(begin: int, end: int, device: torch.device, spec: ModelSpec, least: int = 1) -> list[int]:
    """Returns where a prompt's prefill chunks begin and end. Of several, each has at least `least` tokens."""
    size = max(CHUNKS[device.type], least)
    first = max(begin + size, (spec.rope_switch or 0) + 1)  # under LongRoPE, the first call decides the table for all
    return [begin, *range(first, end - least + 1, size), end]


@torch.inference_mode()
def logits(model: Any, cache: Any, ids: torch.Tensor, keep: torch.Tensor | int = 0, **inputs: Any) -> torch.Tensor:
    """Feeds [batch, tokens] and returns the logits of the last `keep` positions, of those listed, or of all."""
    return model(input_ids=ids, use_cache=True, logits_to_keep=keep, **{cache_keyword(): cache}, **inputs).logits


def last_logits(model: Any, cache: Any, ids: torch.Tensor, **inputs: Any) -> torch.Tensor:
    """Feeds [batch, tokens] and returns the last logits, [batch, vocabulary]."""
    return logits(model, cache, ids, 1, **inputs)[:, -1]
