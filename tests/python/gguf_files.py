"""Tiny models, and GGUF files of them in the form that llama.cpp's converter gives."""

import copy
import functools
import math
import re

import gguf
import numpy as np
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

import models

FULL, SLIDING = "full_attention", "sliding_attention"
SIZES = models.SIZES | {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "vocab_size": 288}
SIZES |= {"initializer_range": 0.15, "tie_word_embeddings": False, "rms_norm_eps": 1e-3}
THETA = {"rope_theta": 500.0}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
YARN = THETA | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
MINISTRAL = {"factor": 512.0, "original_max_position_embeddings": 16, "mscale": 1.0, "mscale_all_dim": 1.0}
GRANITE = {"head_dim": 16, "attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5}
GRANITE |= {"logits_scaling": 2.0, "tie_word_embeddings": True}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 96}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16}
LINEAR |= {"linear_value_head_dim": 16, "layer_types": ["linear_attention", FULL], "rms_norm_eps": 1e-6}
MAMBA = GRANITE | {"layer_types": ["linear_attention", FULL], "shared_intermediate_size": 96, "mamba_n_heads": 8}
MAMBA |= {"mamba_d_state": 16, "position_embedding_type": "nope", "num_local_experts": 0, "num_experts_per_tok": 0}
GPT_OSS = LOCAL_EXPERTS | {"sliding_window": 8}
GEMMA3 = {"num_hidden_layers": 6, "sliding_window": 8, "query_pre_attn_scalar": 32, "tie_word_embeddings": True}
GEMMA3["rope_parameters"] = {FULL: THETA | {"rope_type": "linear", "factor": 8.0}, SLIDING: {"rope_theta": 1e4}}
GEMMA4 = {"sliding_window": 8, "global_head_dim": 64, "final_logit_softcapping": 5.0, "tie_word_embeddings": True}
GEMMA4 |= {"layer_types": [SLIDING, FULL], "hidden_size_per_layer_input": 0}
GEMMA4_SMALL = models.SHARED | {"vocab_size_per_layer_input": 288, "use_double_wide_mlp": True}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LFM2 = {"layer_types": ["conv", FULL], "norm_eps": 1e-3, "head_dim": 16, "tie_word_embeddings": True}
# By transformers' model type, or a variant of one after a colon: the file's architecture, and the config's fields.
FAMILIES = {
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", GRANITE | LOCAL_EXPERTS),
    "granitemoeshared": ("granitemoe", GRANITE | LOCAL_EXPERTS | {"shared_intermediate_size": 64}),
    "granitemoehybrid": ("granitehybrid", MAMBA),
    "granitemoehybrid:experts": ("granitehybrid", MAMBA | LOCAL_EXPERTS | {"shared_intermediate_size": 64}),
    "llama": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "max_position_embeddings": 16384}),
    "mistral": ("llama", {"sliding_window": None, "rope_parameters": THETA}),
    "mixtral": ("llama", LOCAL_EXPERTS),
    "ministral3": ("mistral3", {"rope_parameters": YARN | MINISTRAL | {"llama_4_scaling_beta": 0.1}}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "qwen2": ("qwen2", {"head_dim": 16, "rope_parameters": YARN}),
    "qwen2_moe": ("qwen2moe", SHARED_EXPERT | {"head_dim": 16}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_5_text": ("qwen35", LINEAR),
    "qwen3_5_moe_text": ("qwen35moe", LINEAR | SHARED_EXPERT),
    "gemma3_text": ("gemma3", GEMMA3),
    "gemma4_text": ("gemma4", GEMMA4 | GEMMA4_SMALL),
    "gemma4_text:experts": ("gemma4", GEMMA4 | GEMMA4_EXPERTS),
    "gpt_oss": ("gpt-oss", GPT_OSS | {"rope_parameters": YARN | {"truncate": False}}),
    "gpt_oss:truncated": ("gpt-oss", GPT_OSS | {"rope_parameters": YARN | {"truncate": True}}),
    "lfm2": ("lfm2", LFM2 | {"block_auto_adjust_ff_dim": False}),
    "lfm2_moe": ("lfm2moe", LFM2 | EXPERTS | {"num_dense_layers": 1}),
}
# The metadata that repeats a config's field.
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "shared_intermediate_size": "expert_shared_feed_forward_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "mamba_d_conv": "ssm.conv_kernel",
    "mamba_d_state": "ssm.state_size",
    "mamba_n_groups": "ssm.group_count",
    "mamba_n_heads": "ssm.time_step_rank",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "conv_L_cache": "shortconv.l_cache",
    "num_dense_layers": "leading_dense_block_count",
    "rope_theta": "rope.freq_base",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "truncate": "rope.scaling.yarn_truncate",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
}
RENAMED = {
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a",
    "mamba.D": "ssm_d",
    "expert_bias": "exp_probs_b.bias",
    "router.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
    "experts.down_proj": "ffn_down_exps.weight",
    "down_proj_bias": "ffn_down_exps.bias",
}
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"
VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "qwen2",
    "tokenizer.ggml.tokens": [
        *bytes_to_unicode().values(),
        *("ab", "<|im_start|>", "<|im_end|>", "<stop>", "<think>"),
        *(f"[PAD{i}]" for i in range(261, 288)),
    ],
    "tokenizer.ggml.token_type": [1] * 257 + [3, 3, 3, 4] + [5] * 27,
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.eos_token_id": 259,
    "tokenizer.chat_template": TEMPLATE,
}


@functools.cache
def stock(family):
    """A model with no two weights alike, whose matrices Q8_0 holds exactly wherever its blocks begin."""
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(family.partition(":")[0], **copy.deepcopy(SIZES | FAMILIES[family][1]))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, weight in model.state_dict().items():
        if weight.dim() == 1 or name.endswith("_bias"):
            weight += 0.2 * torch.randn_like(weight)
        else:
            weight.copy_((torch.randn_like(weight) * 40).round().clamp(-127, 127) / 256)
    models.sharpen(model)
    return model


def metadata_of(family):
    (architecture, _), fields = FAMILIES[family], stock(family).config.to_dict()
    rope, kinds = fields["rope_parameters"].get(FULL, fields["rope_parameters"]), fields.get("layer_types")
    own = {key: value for name, key in KEYS.items() if (value := (fields | rope).get(name))}
    if rope["rope_type"] in ("linear", "yarn"):
        own |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if architecture.startswith("qwen35"):
        own |= {"ssm.inner_size": 96, "full_attention_interval": 2, "rope.dimension_count": 8}
    if architecture == "granitehybrid":
        own |= {"attention.head_count_kv": [0, 2], "ssm.inner_size": 128, "rope.scaling.finetuned": False}
    if architecture.startswith("lfm2"):
        own |= {"attention.head_count_kv": [0, 2]} | ({"expert_gating_func": 2} if "moe" in family else {})
    if architecture == "gemma4":
        own |= {"attention.key_length": 64, "attention.key_length_swa": 32}
        own["attention.sliding_window_pattern"] = [kind == SLIDING for kind in kinds]
        own |= {"attention.head_count_kv": [2, 1]} if ":" in family else {"feed_forward_length": [96, 96, 192, 192]}
    return {f"{architecture}.{key}": value for key, value in own.items()}


def _take_value_heads_in_turn(x, dim, width):
    """Of six value heads, the first three belong to one key head."""
    *others, values = x.tensor_split([x.shape[dim] - 6 * width], dim)
    heads = values.split(width, dim)
    return torch.cat([*others, *(heads[i] for i in (0, 3, 1, 4, 2, 5))], dim)


def _converted(architecture, name, x, head_dim):
    if re.search(r"[qk]_proj", name) and re.match("llama|mistral|granite|smollm", architecture):
        x = torch.cat([torch.stack(head.chunk(2), 1).flatten(0, 1) for head in x.split(head_dim)])
    if name.endswith("norm.weight") and re.match("gemma3|qwen35", architecture) and "linear_attn" not in name:
        x = x + 1
    if "linear_attn" in name and "norm" not in name:
        x = _take_value_heads_in_turn(x, int("out_proj" in name), 16 if re.search("qkv|_z|conv|out", name) else 1)
    if architecture == "gpt-oss" and x.dim() == 3:
        x = x.mT
    return -x.exp() if name.endswith("A_log") else x.squeeze() if x.dim() > 1 else x


def _llama3_divisor(frequency):
    turns = LLAMA3["original_max_position_embeddings"] * frequency / (2 * math.pi)
    share = min(1, max(0, (turns - 1) / 3))
    return 1 / (share + (1 - share) / LLAMA3["factor"])


def fused(tensors, name, whole, *parts):
    """The changes that store some tensors as one."""
    names = [name.format(part) for part in parts]
    return dict.fromkeys(names) | {name.format(whole): torch.cat([tensors[each] for each in names])}


def _renamed(family, weights):
    (architecture, _), model, tensors = FAMILIES[family], stock(family), {}
    names = gguf.get_tensor_name_map(next(k for k, v in gguf.MODEL_ARCH_NAMES.items() if v == architecture), 8)
    for name, x in weights.items():
        x = _converted(architecture, name, x, (SIZES | FAMILIES[family][1])["head_dim"])
        layer, end = "blk." + "".join(name.split(".")[2:3]), "bias" if "bias" in name else "weight"
        if "gate_up_proj" in name and architecture == "gemma4":
            tensors[f"{layer}.ffn_gate_up_exps.weight"] = x
        elif "gate_up_proj" in name:
            gate, up = (x[:, ::2], x[:, 1::2]) if architecture == "gpt-oss" else x.chunk(2, 1)
            tensors |= {f"{layer}.ffn_gate_exps.{end}": gate, f"{layer}.ffn_up_exps.{end}": up}
        elif "input_linear" in name:
            tensors[f"{layer}.ffn_gate_shexp.weight"], tensors[f"{layer}.ffn_up_shexp.weight"] = x.chunk(2)
        elif renamed := [new for old, new in RENAMED.items() if name.endswith(old)]:
            tensors[f"{layer}.{renamed[0]}"] = x
        elif name != "lm_head.weight" or not model.config.tie_word_embeddings:
            tensors[f"{names.get_name(name.removesuffix(f'.{end}'))}.{end}"] = x
    return tensors


def tensors_of(family):
    architecture, tensors = FAMILIES[family][0], _renamed(family, stock(family).state_dict())
    if family == "granitemoehybrid":
        tensors = {name.replace("_shexp", ""): x for name, x in tensors.items()}
    if architecture == "qwen35":
        tensors |= fused(tensors, "blk.0.{}.weight", "attn_qkv_gate", "attn_qkv", "attn_gate")
        tensors |= fused(tensors, "blk.0.{}.weight", "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    if family == "llama":
        tensors["rope_freqs.weight"] = torch.tensor([_llama3_divisor(5e5 ** (-i / 16)) for i in range(16)])
    if architecture == "gemma4":
        tensors["rope_freqs.weight"] = torch.tensor([1.0] * 8 + [1e30] * 24)
    return tensors


def _stored(x, kind):
    """A matrix's bytes. Q8_0 gets the scale that makes it exact."""
    if kind != "Q8_0":
        return gguf.quantize(x, gguf.GGMLQuantizationType[kind])
    codes = (x * 256).astype(np.int8).view(np.uint8).reshape(-1, 32)
    scales = np.full((len(codes), 1), 1 / 256, np.float16).view(np.uint8)
    return np.concatenate([scales, codes], 1).reshape(*x.shape[:-1], -1)


def write(path, family="qwen3", kind="Q8_0", metadata=None, tensors=None, architecture=None, **options):
    """Writes a family's file, less the metadata and tensors that are given as None. A tensor may be (bytes, type)."""
    writer = gguf.GGUFWriter(path, architecture or FAMILIES[family][0], **options)
    for key, value in (metadata_of(family) | VOCABULARY | (metadata or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, x in (tensors_of(family) | (tensors or {})).items():
        if isinstance(x, torch.Tensor):
            x = x.contiguous().numpy()
            is_matrix = x.ndim > 1 and x.shape[-1] % 32 == 0 and name.endswith(".weight")
            x = (_stored(x, kind), kind) if is_matrix else (x, "F32")
        if x is not None:
            writer.add_tensor(name, x[0], raw_dtype=gguf.GGMLQuantizationType[x[1]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def write_with_head(path, family, head, alone=False):
    """Writes a Qwen3.5 file in float32, with transformers' MtpModel as one more layer, or as the only one."""
    architecture, weights = FAMILIES[family][0], head.layers[0].state_dict()
    block = {f"model.layers.2.{key.removeprefix('mtp_block.')}": x for key, x in weights.items() if "mtp_block" in key}
    tensors = {name: None for name in tensors_of(family) if alone and name.startswith("blk.")} | _renamed(family, block)
    tensors |= {f"blk.2.nextn.{name}.weight": weights[f"{name}.weight"] + 1 for name in ("enorm", "hnorm")}
    tensors["blk.2.nextn.shared_head_norm.weight"] = weights["post_norm.weight"] + 1
    tensors["blk.2.nextn.eh_proj.weight"] = weights["eh_proj.weight"]
    metadata = {f"{architecture}.block_count": 3, f"{architecture}.nextn_predict_layers": 1}
    return write(path, family, "F32", metadata, tensors)
