"""From a Config to the cache's options."""

import dataclasses

import torch

from sparse_kv.core.options import BY_LENGTH, FORMAT_OF, UNLIMITED, CacheOptions
from sparse_kv.engine.config import Config
from sparse_kv.policies.base import SparsePolicy
from sparse_kv.policies.factory import SparsePolicyType, create_sparse_policy
from sparse_kv.policies.hybrid import HybridPolicy
from sparse_kv.policies.translate import with_policy

PREFILL_PREFIXES = {
    SparsePolicyType.MINFERENCE: "minference_",
    SparsePolicyType.XATTN: "xattn_",
    SparsePolicyType.SKETCH_PREFILL: "sketch_prefill_",
}


def options_of(config: Config, dtype: torch.dtype) -> CacheOptions:
    """Translates a Config. A budget that is a number turns the sketch on, wherever no policy decides the decoding."""
    if dtype not in FORMAT_OF:
        raise TypeError(f"the model's dtype is {dtype}, and dtype needs to be float16, bfloat16 or float32")
    policy = _policy(config)
    left_open = policy is not None and policy._for_phase(is_prefill=False) is None
    if isinstance(config.budget, int):
        if policy is not None and not left_open:
            raise ValueError(f"budget is {config.budget}, and has no effect with {policy!r}; leave it out")
        budget = config.budget
    else:
        by_length = config.budget == "auto" and (left_open or config.sparse_policy is SparsePolicyType.SKETCH)
        budget = BY_LENGTH if by_length else UNLIMITED
    options = CacheOptions(
        block_size=config.kvcache_block_size,
        kv_type=config.kv_type or FORMAT_OF[dtype],
        v_type=config.v_type,
        anchor_type="SKETCH",
        block_selection_mode="SEPARATE",
        budget=budget,
        max_seq_len=config.context_length,
        extend_tokens=config.extend_tokens,
    )
    options = with_policy(dataclasses.replace(options, **config._cache_options), policy)
    if options.sparse or config.enable_cpu_offload:
        return options
    # Dense attention has no other use for the window than to say how many of the latest rows the GPU keeps.
    return dataclasses.replace(options, local_windows_len=max(0, config.context_length - options.block_size))


def _policy(config: Config) -> SparsePolicy | None:
    kind = config.sparse_policy
    if kind is SparsePolicyType.QUEST:
        prefix, arguments = "sparse_", config.with_prefix("sparse_")
        del arguments["policy"]
    elif prefix := PREFILL_PREFIXES.get(kind, ""):
        arguments = config.with_prefix(prefix)
    else:
        return config.policy
    try:
        policy = create_sparse_policy(kind, **arguments)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{prefix}{error}") from None  # its message starts with the rest of the field's name
    return HybridPolicy(policy, None) if kind in PREFILL_PREFIXES and isinstance(config.budget, int) else policy
