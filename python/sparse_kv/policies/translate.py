"""Translates a policy into the options under which the native step decodes for it."""

import dataclasses
from typing import Any

from sparse_kv.core import checks
from sparse_kv.core.options import UNLIMITED, CacheOptions
from sparse_kv.policies.base import SparsePolicy, checked_policy
from sparse_kv.policies.window import window_options

# What the cache's own selector is given, cleared for a policy to fill in.
CLEARED: dict[str, Any] = {"budget": UNLIMITED, "topk": UNLIMITED, "local_windows_len": None, "anchor_num": None}


def native_options(decoding: SparsePolicy, block_size: int) -> dict[str, Any] | None:
    """Returns the options that do a decode policy's work natively, or None if Python has to call the policy."""
    return None if decoding._overrides("select_blocks") else decoding._native(block_size)


def with_policy(options: CacheOptions, policy: SparsePolicy | None) -> CacheOptions:
    """Returns the options with the decode policy's selector, budget, top count and window in place of their own."""
    if policy is None:
        return options
    decoding = checked_policy("policy", policy)._for_phase(is_prefill=False)
    if decoding is None:
        return dataclasses.replace(options, policy=policy)
    chosen = native_options(decoding, options.block_size)
    if chosen is None:  # its blocks arrive as a preselection, and all of them fit in the top
        chosen = window_options(options.block_size, 0, 0, 0) | {"topk": checks.MAX_TOKENS}
    ranks = chosen.get("anchor_type") in ("QUEST", "SKETCH")
    for name, default in [("preselect_block", False), *([] if ranks else [("layer_step", 1), ("token_step", 1)])]:
        if getattr(options, name) != default:
            raise ValueError(f"{name} is {getattr(options, name)}, and has no effect with {decoding!r}; leave it out")
    return dataclasses.replace(options, policy=policy, **CLEARED | chosen)
