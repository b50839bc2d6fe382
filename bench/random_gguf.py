"""GGUF files of the Qwen3.5 family with an MTP head, in a mix of types, whose blocks are random."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from transformers.convert_slow_tokenizer import bytes_to_unicode

# By mix: the usual type, and those of some roles, which the layers take in turn.
MIXES: dict[str, tuple[str, dict[str, tuple[str, ...]]]] = {
    "3.5-bit": (
        "IQ3_S",
        dict.fromkeys(("ffn_gate", "ffn_up"), ("IQ3_XXS", "IQ3_S"))
        | dict.fromkeys(("ssm_out", "attn_output"), ("IQ4_XS",))
        | {"attn_k": ("Q4_K",), "attn_v": ("Q4_K",), "output": ("Q5_K",)},
    ),
    "Q4_K_M": ("Q4_K", {"ffn_down": ("Q6_K", "Q4_K"), "attn_v": ("Q6_K",), "output": ("Q6_K",)}),
}
# Where a block's float16 scale lies, if not first, and the minimum that follows it and centres the values.
SCALE_BYTE, MINIMUM = {"Q6_K": 208}, {"Q4_K": 7.5, "Q5_K": 15.5}
DISTINCT_BLOCKS = 65537


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: str = "F32"
    value: float | None = None  # of all its elements, unless they are random

    def data(self) -> np.ndarray:
        if self.kind == "F32":
            noise = np.random.default_rng(0).normal(0, self.shape[-1] ** -0.5, self.shape)
            return np.full(self.shape, noise if self.value is None else self.value, np.float32)
        blocks, (rows, columns) = _blocks(self.kind, self.shape[1]), self.shape
        return np.resize(blocks, (rows, columns // 256 * blocks.shape[1]))


@functools.cache
def _blocks(kind: str, columns: int) -> np.ndarray:
    """Returns random blocks, with which a product keeps the size of its input."""
    own, at = gguf.GGMLQuantizationType[kind], SCALE_BYTE.get(kind, 0)
    blocks = np.random.default_rng(0).integers(
        256, size=(DISTINCT_BLOCKS, gguf.GGML_QUANT_SIZES[own][1]), dtype=np.uint8
    )
    scales = np.array([1, MINIMUM[kind]] if kind in MINIMUM else [1], np.float16)
    blocks[:, at : at + scales.nbytes] = scales.view(np.uint8)
    size = gguf.dequantize(blocks[:256], own).std() * columns**0.5
    blocks[:, at : at + scales.nbytes] = (scales / size).astype(np.float16).view(np.uint8)
    return blocks


def matrix(mix: str, role: str, rows: int, columns: int, layer: int | None = None) -> Tensor:
    usual, others = MIXES[mix]
    kinds, start = others.get(role, (usual,)), "" if layer is None else f"blk.{layer}."
    return Tensor(f"{start}{role}.weight", (rows, columns), kinds[(layer or 0) % len(kinds)])


def layer_tensors(config: Any, mix: str, layer: int) -> Iterator[Tensor]:
    """Yields a layer's tensors. The layer after the last is the MTP head."""
    width, inner, dim, at = config.hidden_size, config.intermediate_size, config.head_dim, f"blk.{layer}."
    shapes = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    norms = {"attn_norm": width, "post_attention_norm": width}
    if layer == config.num_hidden_layers:
        shapes["nextn.eh_proj"] = (width, 2 * width)
        norms |= dict.fromkeys(("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"), width)
    if [*config.layer_types, "full_attention"][layer] == "full_attention":
        queries, keys = config.num_attention_heads * dim, config.num_key_value_heads * dim
        shapes |= {"attn_q": (2 * queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
        shapes["attn_output"] = (width, queries)
        norms |= {"attn_q_norm": dim, "attn_k_norm": dim}
    else:
        heads, values = config.linear_num_value_heads, config.linear_num_value_heads * config.linear_value_head_dim
        channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
        shapes |= {"attn_qkv": (channels, width), "attn_gate": (values, width), "ssm_out": (width, values)}
        norms["ssm_norm"] = config.linear_value_head_dim
        yield from (Tensor(f"{at}ssm_{name}.weight", (heads, width)) for name in ("alpha", "beta"))
        yield from (Tensor(f"{at}{name}", (heads,), value=-1) for name in ("ssm_a", "ssm_dt.bias"))
        yield Tensor(f"{at}ssm_conv1d.weight", (channels, config.linear_conv_kernel_dim))
    yield from (matrix(mix, role, *shape, layer) for role, shape in shapes.items())
    yield from (Tensor(f"{at}{role}.weight", (size,), value=1) for role, size in norms.items())


def _metadata(config: Any) -> dict[str, Any]:
    own = {
        "block_count": config.num_hidden_layers + 1,
        "nextn_predict_layers": 1,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.dimension_count": config.head_dim // 4,
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }
    tokens = [*bytes_to_unicode().values(), "ab", "<end>"]
    vocabulary = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": tokens + [f"x{i}" for i in range(len(tokens), config.vocab_size)],
        "merges": ["a b"],
        "eos_token_id": len(tokens) - 1,
    }
    return {f"qwen35.{key}": x for key, x in own.items()} | {
        f"tokenizer.ggml.{key}": x for key, x in vocabulary.items()
    }


def write(path: Path, config: Any, mix: str) -> None:
    tensors = [matrix(mix, role, config.vocab_size, config.hidden_size) for role in ("token_embd", "output")]
    tensors.append(Tensor("output_norm.weight", (config.hidden_size,), value=1))
    tensors += [each for layer in range(config.num_hidden_layers + 1) for each in layer_tensors(config, mix, layer)]
    writer = gguf.GGUFWriter(path, "qwen35")
    for key, value in _metadata(config).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for each in tensors:
        kind = gguf.GGMLQuantizationType[each.kind]
        size = np.prod(gguf.quant_shape_to_byte_shape(each.shape, kind))
        writer.add_tensor_info(each.name, each.shape, np.dtype(np.float32), int(size), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for each in tensors:
        writer.write_tensor_data(each.data())
    writer.close()
