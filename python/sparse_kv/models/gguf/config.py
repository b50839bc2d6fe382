"""The transformers config that a GGUF file's metadata describes, for each architecture that can be loaded."""

import logging
import math
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from sparse_kv.models.gguf.file import REQUIRED, GgufFile

logger = logging.getLogger("sparse_kv")

Fields = dict[str, Any]

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
EMBEDDINGS, ROPE_FACTORS = "token_embd.weight", "rope_freqs.weight"
# Settings that the tensors' shapes repeat, that only images need, or that converters write for layers that are absent.
HARMLESS = re.compile(
    r"vocab_size|pooling_type|deepstack_mapping|(expert_(shared_)?)?feed_forward_length|expert_(used_)?count|ssm\..*"
    r"|attention\.value_length(_swa)?|rope\.(dimension_(count_swa|sections)|scaling\.(finetuned|original_context_length))"
    r"|full_attention_interval"
)
YARN = {
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
GEMMA3_27B_LAYERS = 62


class Settings:
    """The metadata under a file's architecture. It notes which have been read."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self._prefix = file, f"{file.architecture}."
        self.unread = {key.removeprefix(self._prefix) for key in file.metadata if key.startswith(self._prefix)}
        self.layers: int = self("block_count") - self("nextn_predict_layers", 0)
        if not 0 < self.layers <= len(file.tensors):
            raise file.damage(f"it has {len(file.tensors):,} tensors for {self.layers:,} layers")

    def __call__(self, key: str, default: Any = REQUIRED, kind: Any = int | float) -> Any:
        self.unread.discard(key)
        value = self.file.get(self._prefix + key, kind, default)
        if isinstance(value, int | float) and not 0 <= value < math.inf:
            raise self.file.damage(f"its {self._prefix}{key} is {value}")
        return value

    def count(self, key: str, most: int, default: Any = REQUIRED) -> int:
        """Returns a setting that no tensor's shape confirms, and that another one bounds."""
        value: int = self(key, default, int)
        if value != default and not 0 < value <= most:
            raise self.file.damage(f"its {self._prefix}{key} is {value:,}, and not 1 to {most:,}")
        return value

    def each(self, key: str, default: Any = REQUIRED) -> list[Any]:
        """Returns a setting's value in each layer."""
        value = self(key, default, int | list)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def has(self, *names: str, layer: int | None = None) -> bool:
        """Returns whether a layer, or any layer, has one of these tensors."""
        layers = range(self.layers) if layer is None else [layer]
        return any(f"blk.{each}.{name}" in self.file.tensors for each in layers for name in names)

    def periodic(self, period: int) -> list[bool]:
        """Returns True for each layer but the last of every `period`."""
        return [bool((layer + 1) % period) for layer in range(self.layers)]


def read_config(file: GgufFile) -> Any:
    """Returns the config of a file's model, and refuses an architecture or a setting that cannot be followed."""
    if file.architecture not in ARCHITECTURES:
        remedy = f"use the model that it was made from, or a file of {', '.join(ARCHITECTURES)}"
        raise file.refusal(f"has the architecture {file.architecture!r:.80}", remedy)
    if any(".hadamard." in key for key in file.metadata):
        raise file.refusal("has weights that are rotated by a Hadamard transform")
    if EMBEDDINGS not in file.tensors:
        raise file.damage(f"it lacks {EMBEDDINGS}")
    with file.parsing():
        get = Settings(file)
        fields = ARCHITECTURES[file.architecture](get, _common(get))
        config = transformers.AutoConfig.for_model(**fields)
        if config.rope_parameters.get("rope_type") == "llama3":
            _check_llama3(file, config)
    if unknown := sorted(key for key in get.unread if not HARMLESS.fullmatch(key)):
        logger.warning("%s has settings that are ignored, which may change its answers: %s", file.name, unknown)
    return config


def _common(get: Settings) -> Fields:
    file, width, heads = get.file, get("embedding_length"), max(get.each("attention.head_count"))
    head_dim = get("attention.key_length", width // heads)
    if heads * head_dim > max(max(x.shape, default=0) for x in file.tensors.values()):
        raise file.damage(f"it has no tensor that is wide enough for {heads:,} heads of {head_dim:,}")
    if not get("attention.causal", True):
        raise file.refusal("has attention that is not causal", "use a model that generates text")
    if get("rope.dimension_count", head_dim) != head_dim and not file.architecture.startswith("qwen35"):
        raise file.refusal("rotates only a part of each head")
    return {
        "dtype": torch.bfloat16,
        "vocab_size": file.tensors[EMBEDDINGS].shape[0],
        "hidden_size": width,
        "intermediate_size": get.each("feed_forward_length", 0)[0],
        "num_hidden_layers": get.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(get.each("attention.head_count_kv", heads)),
        "head_dim": head_dim,
        "max_position_embeddings": get("context_length"),
        "rms_norm_eps": get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(get),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "pad_token_id": None,
        **{f"{name}_token_id": file.get(f"tokenizer.ggml.{name}_token_id", int, None) for name in ("bos", "eos")},
    }


def _rope(get: Settings) -> Fields:
    rope = {"rope_type": "default", "rope_theta": get("rope.freq_base", 10000.0)}
    factor = get("rope.scaling.factor", 0) or get("rope.scale_linear", 0)
    if (kind := get("rope.scaling.type", "linear", str)) not in ("none", "linear", "yarn"):
        raise get.file.refusal(f"has a rotary embedding that is scaled by {kind!r:.80}")
    if kind != "none" and factor:
        rope |= {"rope_type": kind, "factor": factor}
    if rope["rope_type"] == "yarn":
        rope["original_max_position_embeddings"] = get("rope.scaling.original_context_length", get("context_length"))
        rope |= {ours: x for ours, key in YARN.items() if (x := get(f"rope.scaling.{key}", None)) is not None}
    if ROPE_FACTORS in get.file.tensors and get.file.architecture != "gemma4":
        if rope["rope_type"] != "default":
            raise get.file.refusal("has a rotary embedding that is scaled twice")
        rope |= {"rope_type": "llama3", "factor": float(get.file.values(ROPE_FACTORS).max()), **LLAMA3}
    return rope


def _check_llama3(file: GgufFile, config: Any) -> None:
    """Checks that Llama 3's settings, which a file leaves out, give the divisor that it has for each frequency."""
    factors = file.values(ROPE_FACTORS)
    if factors.shape == (config.head_dim // 2,):
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(len(factors)) / len(factors))
        if torch.allclose(ROPE_INIT_FUNCTIONS["llama3"](config)[0], plain / factors, rtol=1e-4, atol=0):
            return
    raise file.refusal(f"has a {ROPE_FACTORS} that is not Llama 3's")


def _experts(get: Settings, count: str = "num_experts") -> Fields:
    return {count: get("expert_count"), "num_experts_per_tok": get.count("expert_used_count", get("expert_count"))}


def _expert_sizes(get: Settings, shared: bool = False) -> Fields:
    """Reads the experts' widths from their tensors, since early files do not state them."""
    names = {"moe_intermediate_size": "exps"} | ({"shared_expert_intermediate_size": "shexp"} if shared else {})
    last = f"blk.{get.layers - 1}.ffn_down"
    return {field: get.file.tensors[f"{last}_{end}.weight"].shape[-1] for field, end in names.items()}


def _windows(get: Settings, period: int) -> Fields:
    window = get.count("attention.sliding_window", get("context_length"), 0)
    pattern = get("attention.sliding_window_pattern", period, int | list)
    slides = pattern if isinstance(pattern, list) else get.periodic(pattern)
    kinds = [SLIDING if window and each else FULL for each in slides]
    return {"layer_types": kinds} | ({"sliding_window": window} if window else {})


def _llama(get: Settings, common: Fields) -> Fields:
    if get("expert_count", 0):
        return common | _experts(get, "num_local_experts") | {"model_type": "mixtral"}
    biases = {"attention_bias": get.has("attn_q.bias", "attn_qkv.bias"), "mlp_bias": get.has("ffn_up.bias")}
    return common | biases | {"model_type": "llama"}


def _mistral3(get: Settings, common: Fields) -> Fields:
    if (beta := get("attention.temperature_scale", None)) is None:
        return _llama(get, common)
    if common["rope_parameters"]["rope_type"] != "yarn":
        raise get.file.refusal("scales its queries by their position without YaRN")
    scales = {"mscale": 1.0, "mscale_all_dim": get("rope.scaling.yarn_log_multiplier"), "llama_4_scaling_beta": beta}
    return common | {"model_type": "ministral3", "rope_parameters": common["rope_parameters"] | scales}


def _granite_scales(get: Settings, common: Fields) -> Fields:
    return _llama(get, common) | {
        "attention_multiplier": get("attention.scale", 0) or common["head_dim"] ** -0.5,
        "embedding_multiplier": get("embedding_scale", 0) or 1.0,
        "residual_multiplier": get("residual_scale", 0) or 1.0,
        "logits_scaling": get("logit_scale", 0) or 1.0,
    }


def _granite(get: Settings, common: Fields) -> Fields:
    if not get("rope.scaling.finetuned", True):
        raise get.file.refusal("is a granite model with neither a rotary embedding nor Mamba layers")
    fields = _granite_scales(get, common) | {"model_type": "granitemoe" if get("expert_count", 0) else "granite"}
    if get.has("ffn_down_shexp.weight"):
        width = get("expert_shared_feed_forward_length")
        return fields | {"model_type": "granitemoeshared", "shared_intermediate_size": width}
    return fields


def _granite_hybrid(get: Settings, common: Fields) -> Fields:
    return _granite_scales(get, common) | {
        "model_type": "granitemoehybrid",
        "layer_types": [FULL if heads else RECURRENT for heads in get.each("attention.head_count_kv")],
        "position_embedding_type": "rope" if get("rope.scaling.finetuned", True) else "nope",
        "num_local_experts": get("expert_count", 0),
        "shared_intermediate_size": get("expert_shared_feed_forward_length"),
        "mamba_d_conv": get("ssm.conv_kernel"),
        "mamba_d_state": get("ssm.state_size"),
        "mamba_n_groups": get("ssm.group_count"),
        "mamba_n_heads": get("ssm.time_step_rank"),
        "mamba_expand": get("ssm.inner_size") // common["hidden_size"],
        "mamba_conv_bias": get.has("ssm_conv1d.bias"),
    }


def _smollm3(get: Settings, common: Fields) -> Fields:
    rotates = get("attention.rope_pattern", get.periodic(4), list)
    return _llama(get, common) | {"model_type": "smollm3", "no_rope_layers": list(map(int, rotates))}


def _qwen2_moe(get: Settings, common: Fields) -> Fields:
    return common | _experts(get) | _expert_sizes(get, True) | {"model_type": "qwen2_moe", "norm_topk_prob": False}


def _qwen3_moe(get: Settings, common: Fields) -> Fields:
    return common | _experts(get) | _expert_sizes(get) | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def _qwen35(get: Settings, common: Fields) -> Fields:
    recurrent = get.each("attention.recurrent_layers", get.periodic(get("full_attention_interval", 4)))
    rope = {"partial_rotary_factor": get.count("rope.dimension_count", common["head_dim"]) / common["head_dim"]}
    return common | {
        "model_type": "qwen3_5_text",
        "layer_types": [RECURRENT if each else FULL for each in recurrent],
        "rope_parameters": common["rope_parameters"] | rope,
        "linear_conv_kernel_dim": get("ssm.conv_kernel"),
        "linear_key_head_dim": get("ssm.state_size"),
        "linear_value_head_dim": get("ssm.inner_size") // get("ssm.time_step_rank"),
        "linear_num_key_heads": get("ssm.group_count"),
        "linear_num_value_heads": get("ssm.time_step_rank"),
    }


def _qwen35_moe(get: Settings, common: Fields) -> Fields:
    return _qwen35(get, common) | _experts(get) | _expert_sizes(get, True) | {"model_type": "qwen3_5_moe_text"}


def _gemma(get: Settings, common: Fields) -> Fields:
    local = {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", 10000.0)}
    return (common | _windows(get, 6)) | {
        "rope_parameters": {FULL: common["rope_parameters"], SLIDING: local},
        "final_logit_softcapping": get("final_logit_softcapping", 0) or None,
    }


def _gemma3(get: Settings, common: Fields) -> Fields:
    # No file states the scale of the scores, and that of the largest model differs.
    is_27b, per_head = get.layers == GEMMA3_27B_LAYERS, common["hidden_size"] // common["num_attention_heads"]
    scalar = per_head if is_27b else common["head_dim"]
    return _gemma(get, common) | {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar}


def _gemma4(get: Settings, common: Fields) -> Fields:
    fields, factors = _gemma(get, common), get.file.values(ROPE_FACTORS)
    turning = int((factors == 1).sum())  # a huge divisor stops each of the other frequencies
    if 2 * len(factors) != common["head_dim"] or not (factors[turning:] > 1e20).all():
        raise get.file.refusal(f"has a {ROPE_FACTORS} that is not Gemma 4's")
    fields["rope_parameters"][FULL] |= {"rope_type": "proportional", "partial_rotary_factor": turning / len(factors)}
    kv_heads = dict(zip(fields["layer_types"], get.each("attention.head_count_kv"), strict=True))
    if get("expert_count", 0):
        fields |= {"enable_moe_block": True, "num_experts": get("expert_count")} | _expert_sizes(get)
        fields["top_k_experts"] = get.count("expert_used_count", get("expert_count"))
    per_layer = get.file.tensors.get("per_layer_token_embd.weight")
    return fields | {
        "model_type": "gemma4_text",
        "head_dim": get("attention.key_length_swa"),
        "global_head_dim": common["head_dim"],
        "num_key_value_heads": kv_heads.get(SLIDING, kv_heads[FULL]),
        "num_global_key_value_heads": kv_heads[FULL],
        "attention_k_eq_v": not get.has("attn_v.weight", "attn_qkv.weight", layer=fields["layer_types"].index(FULL)),
        "num_kv_shared_layers": get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": len(set(get.each("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": per_layer.shape[0] if per_layer else common["vocab_size"],
    }


def _gpt_oss(get: Settings, common: Fields) -> Fields:
    if common["rope_parameters"]["rope_type"] == "yarn":
        common["rope_parameters"].setdefault("truncate", False)  # early files leave it out
    return common | _experts(get, "num_local_experts") | _windows(get, 2) | {"model_type": "gpt_oss"}


def _lfm2(get: Settings, common: Fields) -> Fields:
    eps = common.pop("rms_norm_eps")
    return common | {
        "model_type": "lfm2",
        "norm_eps": eps,
        "layer_types": [FULL if heads else "conv" for heads in get.each("attention.head_count_kv")],
        "conv_L_cache": get("shortconv.l_cache"),
        "conv_bias": get.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(get: Settings, common: Fields) -> Fields:
    if get("expert_gating_func") != 2:
        raise get.file.refusal("does not choose its experts by a sigmoid")
    return (_lfm2(get, common) | _experts(get) | _expert_sizes(get)) | {
        "model_type": "lfm2_moe",
        "num_dense_layers": get("leading_dense_block_count", 0),
        "use_expert_bias": get.has("exp_probs_b.bias"),
    }


# By the file's general.architecture: what turns the fields that all have into its config's.
ARCHITECTURES: dict[str, Callable[[Settings, Fields], Fields]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "granitehybrid": _granite_hybrid,
    "granitemoe": _granite,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2_moe,
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": lambda get, common: common | {"model_type": "qwen2"},
    "qwen2moe": _qwen2_moe,
    "qwen3": lambda get, common: common | {"model_type": "qwen3"},
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35_moe,
    "smollm3": _smollm3,
}
