"""What tells one model from another, so that a saved cache is used only with the model that made it."""

import functools
import itertools
import json
import re
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import xxhash

from sparse_kv.cache.io import adapters
from sparse_kv.cache.io.tensor_file import Reader, bytes_of
from sparse_kv.core.options import QUANTIZATIONS
from sparse_kv.ops.packed import PackedWeight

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
# More of them, which the keys of the first disk tiers leave out.
LATER_SETTINGS = (
    "hidden_activation",
    "activation_function",
    "layer_norm_eps",
    "layer_norm_epsilon",
    "norm_eps",
    "embedding_multiplier",
    "residual_multiplier",
    "clip_qkv",
    "swiglu_limit",
    "num_experts_per_tok",
    "top_k_experts",
    "norm_topk_prob",
    "routed_scaling_factor",
)
ROPES_OF_LENGTH = ("dynamic", "yarn", "longrope")
# A checkpoint rounds to the same numbers whether it was loaded in 32 bits or in one of these.
ROUNDINGS = {"bfloat16": torch.bfloat16, "float16": torch.float16}
CHUNK_VALUES = 1 << 22
ROW_WORDS = 1024
STAMP_VALUES = 17


def settings(config: Any) -> dict[str, Any]:
    """The fields of a config that shape keys and values: flat, and as JSON gives them back."""
    if hasattr(config, "get_text_config"):
        config = config.get_text_config(decoder=True)
    found = {name: getattr(config, name) for name in (*SETTINGS, *LATER_SETTINGS) if hasattr(config, name)}
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    nested = rope and all(isinstance(value, Mapping | None) for value in rope.values())  # by type of layer
    for kind, own in rope.items() if nested else [("", rope)]:
        own = {"rope_type": "default", "partial_rotary_factor": 1.0, **own} if own else {}
        if own.get("rope_type") in ROPES_OF_LENGTH:
            found["max_position_embeddings"] = getattr(config, "max_position_embeddings", None)
        found |= {f"{kind}.{name}".lstrip("."): value for name, value in own.items()}
    return json.loads(json.dumps(found, default=lambda value: type(value).__name__))


def check_settings(reader: Reader, ours: Mapping[str, Any]) -> None:
    """Refuses a file with other settings. Only those that both have count: transformers adds and drops some."""
    with reader.parsing():
        for name, saved in reader.facts.get("settings", {}).items():
            if ours.get(name, saved) != saved:
                raise reader.refusal(f"is from another model: its {name} is {saved}, and this model's is {ours[name]}")


def decoder_of(model: Any) -> Any:
    """The part of a model that makes keys and values: neither the output head nor a vision tower."""
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        raise TypeError(f"model is a {type(model).__name__}, and needs a transformers model")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise ValueError("model has a PEFT adapter that adds tokens, which no cache can identify; use one like LoRA")
    return getattr(model, "get_decoder", lambda: model)()


class ModelIdentity:
    """A model's settings, and digests of its weights, which are computed when first needed.

    The digests are those of the checkpoint, also where the model has been quantized, with the adapters in use.
    """

    def __init__(self, model: Any, config: Any = None) -> None:
        self._decoder = decoder_of(model)
        self.settings = settings(self._decoder.config if config is None else config)
        self._digest = functools.cache(functools.partial(_digest, self._decoder))
        formats = {x.format for x in self._decoder.parameters() if isinstance(x, PackedWeight) and not x.published}
        self.quantization = next((name for name in reversed(QUANTIZATIONS) if QUANTIZATIONS[name] in formats), None)

    @property
    def weights(self) -> dict[str, str]:
        return {name: self._digest(dtype) for name, dtype in ROUNDINGS.items()}

    def weights_in_float32(self, vectors: Iterable[torch.Tensor], dtype: torch.dtype) -> dict[str, str]:
        """The digests that a model in `dtype` would have, had loading not rounded these vectors of its checkpoint."""
        originals = {bytes(bytes_of(x.to(dtype))): x for x in vectors}
        if not originals:
            return self.weights
        return {name: _digest(self._decoder, each, originals) for name, each in ROUNDINGS.items()}

    def check(self, reader: Reader) -> None:
        """Refuses a file that another model made."""
        check_settings(reader, self.settings)
        with reader.parsing():
            saved = {dtype: reader.facts["weights"][name] for name, dtype in ROUNDINGS.items()}
        if not any(self._digest(dtype) == digest for dtype, digest in saved.items()):
            raise reader.refusal("is from another model: the weights differ, or the adapters in use")
        # Keys from the full weights only do a quantized model good. Those from quantized ones would harm any other.
        if (theirs := reader.facts.get("quantization")) not in (None, self.quantization):
            raise reader.refusal(
                f"was made with {theirs} weights, and this model's are {self.quantization or 'not quantized'}; load it "
                f"with --quantize {theirs} (quantization= in LLM), or read the text again"
            )


class WeightsStamp:
    """A quick mark of a model's weights as they are now, to notice that they have changed.

    It has a few values of each, and torch's count of writes in place. A digest would take seconds.
    """

    def __init__(self, model: Any) -> None:
        decoder = decoder_of(model)
        self.model = weakref.ref(decoder)  # a cache must not keep a model's memory alive
        plain = [x for x in decoder.parameters() if type(x) is torch.nn.Parameter and not x.is_meta and x.numel()]
        self._adapters = [x.name for x in adapters.entries(decoder) if x.role], adapters.settings(decoder)
        self._versions = [(weakref.ref(x), x._version) for x in plain if not x.is_inference()]
        with torch.inference_mode():
            samples = [x.reshape(-1)[:: -(-x.numel() // STAMP_VALUES)].to(plain[0].device) for x in plain]
            self._samples = torch.cat(samples).float().cpu() if samples else torch.empty(0)

    def written(self) -> bool:
        """Whether torch has counted a write to any weight since."""
        return any((x := own()) is not None and x._version != at for own, at in self._versions)

    def matches(self, model: Any) -> bool:
        """Whether a model has these weights and adapters, in any dtype and on any device."""
        now = WeightsStamp(model)
        if now._adapters != self._adapters or (now.model() is self.model() and self.written()):
            return False
        return now._samples.shape == self._samples.shape and now._samples.allclose(self._samples, 2**-6, 1e-6, True)


def _digest(model: torch.nn.Module, dtype: torch.dtype, originals: Mapping[bytes, torch.Tensor] | None = None) -> str:
    """Hashes every weight with its layer's number. Names and order are left out, since releases change them.

    An adapter's weight is hashed with its role, or not at all. `originals` replace the vectors that have those bytes.
    """
    roles = {entry.name: entry.role for entry in adapters.entries(model)}
    parts = {xxhash.xxh3_128_digest(json.dumps(each).encode()) for each in adapters.settings(model).items()}
    for name, tensor in model.state_dict(keep_vars=True).items():
        role = next((roles[x] for x in itertools.accumulate(name.split("."), "{}.{}".format) if x in roles), "")
        if role is None or not isinstance(tensor, torch.Tensor):
            continue
        if tensor.is_meta or hasattr(tensor, "device_mesh"):
            raise ValueError(
                f"the model's {name} is offloaded or sharded, and a saved cache must identify every weight"
            )
        if originals and tensor.dim() == 1:
            tensor = originals.get(bytes(bytes_of(tensor.detach().cpu())), tensor)
        layer = re.search(r"(?:^|\.)(\d+)\.", name)
        checksum = xxhash.xxh3_128((role or (layer[1] if layer else "")).encode())
        for sums in weight_sums(tensor, dtype):
            checksum.update(bytes_of(sums))
        parts.add(checksum.digest())
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(parts)))


def source_sums(weight: torch.Tensor) -> dict[torch.dtype, list[torch.Tensor]]:
    """What the digest takes of a weight that is about to be packed."""
    return {dtype: [sums.cpu() for sums in weight_sums(weight, dtype)] for dtype in ROUNDINGS.values()}


def weight_sums(weight: torch.Tensor, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """Yields what the digest takes of one weight, rounded to a dtype."""
    if isinstance(weight, PackedWeight) and weight.source_sums:
        yield from weight.source_sums[dtype]
        return
    if isinstance(weight, PackedWeight) and weight.format == "FP8":  # as the model that transformers dequantizes
        yield from (_sums(chunk.to(dtype)) for chunk in weight.chunks(CHUNK_VALUES))
        return
    for chunk in getattr(weight, "stored", weight).detach().reshape(-1).split(CHUNK_VALUES):
        yield _sums(chunk.to(dtype) if chunk.is_floating_point() else chunk)


def _sums(values: torch.Tensor) -> torch.Tensor:
    """The sums of the rows and columns of 64-bit words: every bit counts, and little has to leave a GPU."""
    data = values.contiguous().view(torch.uint8)
    if (missing := -len(data) % (8 * ROW_WORDS)) or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(missing)])
    words = data.view(torch.int64).view(-1, ROW_WORDS)
    return torch.cat([words.sum(0), words.sum(1)])
