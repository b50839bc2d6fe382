"""Tiny random-weight models, each beside an unmodified twin."""

import copy

import torch
import transformers

from sparse_kv import SparseCache
from sparse_kv.models.forward import cache_keyword

SIZES = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.08,
    "max_position_embeddings": 8192,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GEMMA = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 40}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 24},
    "qwen2": {},
    "qwen3": {},
    "phi3": {},
    "gemma": {},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA,
}

LINEAR = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRIDS = {
    "lfm2": {"num_hidden_layers": 5, "layer_types": ["conv", "full_attention"] * 2 + ["conv"]},
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": LINEAR | EXPERTS | {"shared_expert_intermediate_size": 32},
}


def twins(family="llama", device="cpu", **changes):
    """The model with our attention, and the same weights with eager attention."""
    sizes = SIZES | (FAMILIES | HYBRIDS | {"qwen3_moe": EXPERTS}).get(family, {})
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(sizes | changes))
    ours, stock = (
        transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation=name).eval().to(device)
        for name in ("sparse_kv", "eager")
    )
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def exact_cache(model, **options):
    return SparseCache(model.config, **{"budget": None, "kv_type": "FP32", "block_size": 32} | options)


def tokens(count, batch=1, device="cpu"):
    return torch.randint(2, 256, (batch, count)).to(device)


@torch.no_grad()
def logits(model, ids, cache=None, **inputs):
    return model(ids, **({} if cache is None else {cache_keyword(): cache}), **inputs).logits


def generate(model, ids, cache=None, count=12, **options):
    options.setdefault("attention_mask", torch.ones_like(ids))
    options |= {} if cache is None else {cache_keyword(): cache}
    return model.generate(ids, max_new_tokens=count, **{"do_sample": False} | options)


def decode_logits(model, ids, cache, prompt):
    """Prefills `prompt` tokens, feeds the rest one by one, and returns the logits of those steps."""
    logits(model, ids[:, :prompt], cache)
    return torch.cat([logits(model, token, cache) for token in ids[:, prompt:].split(1, 1)], 1)
