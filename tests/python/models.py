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
ROPE = {"rope_type": "default", "rope_theta": 1e4}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 24},
    "qwen2": {},
    "qwen3": {},
    "phi3": {},
    "gemma": {},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA,
    "gpt_oss": {"sliding_window": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": ROPE},
}
# The last two layers read the keys and values of the two before them.
SHARED = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": 512,
    "hidden_size_per_layer_input": 32,
    "tie_word_embeddings": False,
}
GEMMA3N = SHARED | {"activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0], "laurel_rank": 8}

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
    "gemma4_text": SHARED | {"global_head_dim": 128, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
}


def sharpen(model):
    """Makes learned sinks matter, and tames Gemma's scores, which have no scale and would make attention one-hot."""
    for name, parameter in model.named_parameters():
        if name.endswith(".sinks"):
            parameter.data.normal_(3, 2)
        elif name.endswith(".q_norm.weight") and model.config.model_type in ("gemma3n_text", "gemma4_text"):
            parameter.data.fill_(0.15)


def twins(family="llama", device="cpu", **changes):
    """The model with our attention, and the same weights with eager attention."""
    sizes = SIZES | (FAMILIES | HYBRIDS | {"qwen3_moe": EXPERTS, "gemma3n_text": GEMMA3N}).get(family, {})
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(sizes | changes))
    ours, stock = (
        transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation=name).eval().to(device)
        for name in ("sparse_kv", "eager")
    )
    sharpen(stock)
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
