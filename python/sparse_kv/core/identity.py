"""What tells one model from another, so that a saved cache is used only with the model that made it."""

import json
import re
from collections.abc import Mapping
from typing import Any

import torch
import xxhash

from sparse_kv.core.tensor_file import Reader, bytes_of

# Config fields that change keys or values, and that no weight shows.
SETTINGS = (
    "model_type",
    "rope_theta",
    "no_rope_layers",
    "sliding_window",
    "layer_types",
    "attn_logit_softcapping",
    "query_pre_attn_scalar",
    "attention_multiplier",
    "rms_norm_eps",
    "hidden_act",
)
ROPES_OF_LENGTH = ("dynamic", "yarn", "longrope")
# A checkpoint rounds to the same numbers whether it was loaded in 32 bits or in one of these.
ROUNDINGS = {"bfloat16": torch.bfloat16, "float16": torch.float16}
CHUNK_VALUES = 1 << 22
ROW_WORDS = 1024


def settings(config: Any) -> dict[str, Any]:
    """Flat, and as JSON gives them back."""
    if hasattr(config, "get_text_config"):
        config = config.get_text_config(decoder=True)
    found = {name: getattr(config, name) for name in SETTINGS if hasattr(config, name)}
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    nested = rope and all(isinstance(value, Mapping | None) for value in rope.values())  # by type of layer
    for kind, own in rope.items() if nested else [("", rope)]:
        own = {"rope_type": "default", "partial_rotary_factor": 1.0, **own} if own else {}
        if own.get("rope_type") in ROPES_OF_LENGTH:
            found["max_position_embeddings"] = getattr(config, "max_position_embeddings", None)
        found |= {f"{kind}.{name}".lstrip("."): value for name, value in own.items()}
    return json.loads(json.dumps(found, default=lambda value: type(value).__name__))


def check_settings(reader: Reader, config: Any) -> None:
    """Only fields that both have are compared, since releases of transformers add and drop them."""
    ours = settings(config)
    with reader.parsing():
        for name, saved in reader.facts.get("settings", {}).items():
            if ours.get(name, saved) != saved:
                raise reader.refusal(f"is from another model: its {name} is {saved}, and this model's is {ours[name]}")


def weights(model: torch.nn.Module) -> dict[str, str]:
    return {name: _digest(model, dtype) for name, dtype in ROUNDINGS.items()}


def check_weights(reader: Reader, model: torch.nn.Module) -> None:
    with reader.parsing():
        saved = {dtype: reader.facts["weights"][name] for name, dtype in ROUNDINGS.items()}
    if not any(_digest(model, dtype) == digest for dtype, digest in saved.items()):
        raise reader.refusal("is from another model: the weights differ")


def _digest(model: torch.nn.Module, dtype: torch.dtype) -> str:
    """Of every weight with its layer's number. Names and their order are left out, since releases change them."""
    parts = set()
    for name, tensor in model.state_dict().items():
        if not isinstance(tensor, torch.Tensor):
            continue
        if tensor.is_meta or hasattr(tensor, "device_mesh"):
            raise ValueError(
                f"the model's {name} is offloaded or sharded, and a saved cache must identify every weight"
            )
        layer = re.search(r"(?:^|\.)(\d+)\.", name)
        checksum = xxhash.xxh3_128(layer[1].encode() if layer else b"")
        for chunk in tensor.reshape(-1).split(CHUNK_VALUES):
            checksum.update(bytes_of(_sums(chunk.to(dtype) if chunk.is_floating_point() else chunk)))
        parts.add(checksum.digest())
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(parts)))


def _sums(values: torch.Tensor) -> torch.Tensor:
    """The sums of the rows and columns of 64-bit words: every bit counts, and little has to leave a GPU."""
    data = values.contiguous().view(torch.uint8)
    if (missing := -len(data) % (8 * ROW_WORDS)) or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(missing)])
    words = data.view(torch.int64).view(-1, ROW_WORDS)
    return torch.cat([words.sum(0), words.sum(1)])
