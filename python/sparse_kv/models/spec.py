"""What a model's config says about its layers, and which models are refused."""

import dataclasses
import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from sparse_kv.core.options import Shape

ATTENTION_KINDS = ("full_attention", "sliding_attention")
# Layers that keep a state of fixed size, and layers that keep nothing.
WINDOW = "window"  # our name for a sliding layer whose heads differ from the other layers': models/window.py
RECURRENT_KINDS = ("conv", "linear_attention", WINDOW)
STATELESS_KINDS = ("mlp", "moe")
NOT_CAUSAL = "its attention is not causal"
HEADS_DIFFER = "its heads differ in number or size"
VALUES_DIFFER = "its keys and values differ in size"
HEAD_FIELDS = {"head_dim", "num_key_value_heads", "num_attention_heads"}
# Config fields that, when set, mean attention which is not a causal softmax over one key and value per token.
UNSUPPORTED = {
    "is_encoder_decoder": "it has an encoder",
    "kv_lora_rank": "it uses latent attention",
    "cross_attention_layers": "it has cross-attention layers",
    "alibi": "it adds ALiBi biases",
    "attention_chunk_size": "it uses chunked attention",
}
REFUSED_TYPES = {
    "git": "it has attention classes of its own",
    "jamba": "its Mamba layers forget their state at each chunk",
    "minimax": "it needs a cache of its own",
    "recurrent_gemma": "it keeps its state outside the cache",
}


def refusal(model_type: str, reason: str) -> ValueError:
    return ValueError(f"sparse_kv does not support the model type '{model_type}': {reason}")


@dataclass(frozen=True)
class ModelSpec:
    """A model's layers, and the traits of its config that the runtime must respect."""

    model_type: str
    kinds: tuple[str, ...]  # of each layer. Windows come with each call, since a model may ignore its config's.
    shape: Shape  # of the KV cache
    states_per_layer: int  # of a recurrent layer
    rope_switch: int | None  # LongRoPE uses another table in any call that reaches past this many positions
    rope_reads_positions: bool  # on the host, which a CUDA graph cannot hold
    drops_cache: bool  # the model's generate discards a cache whose truth value is True, to read the prompt again
    takes_images: bool = False

    @classmethod
    def of(cls, config: Any) -> "ModelSpec":
        """Reads a transformers config, and refuses a model that cannot run here."""
        name = getattr(config, "model_type", type(config).__name__)
        text = config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config
        for field, reason in UNSUPPORTED.items():
            if getattr(config, field, None) or getattr(text, field, None):
                raise refusal(name, reason)
        if name in REFUSED_TYPES:
            raise refusal(name, REFUSED_TYPES[name])
        if getattr(text, "n_recurrent_loops", 1) > 1:
            raise refusal(name, "it runs its layers in loops")
        if getattr(text, "is_causal", None) is False or getattr(text, "use_bidirectional_attention", None) in (
            True,
            "all",
        ):
            raise refusal(name, NOT_CAUSAL)
        kinds = getattr(text, "layer_types", None) or ()
        if unknown := sorted(set(kinds) - {*ATTENTION_KINDS, *RECURRENT_KINDS, *STATELESS_KINDS}):
            raise refusal(name, f"it has {' and '.join(unknown)} layers")
        if kinds and set(kinds).isdisjoint(ATTENTION_KINDS):
            raise refusal(name, "it has no attention layers")
        check_attention_interface(name, text)
        rope = getattr(text, "rope_parameters", None) or {}
        return cls(
            name,
            *_layers(name, text, kinds),
            getattr(text, "number_of_conv_states", 1),
            rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None,
            any(kind in str(rope) for kind in ("dynamic", "longrope")),
            name.startswith("phi") and hasattr(text, "original_max_position_embeddings"),
            hasattr(config, "vision_config"),
        )

    @cached_property
    def attention_layers(self) -> list[int]:
        return [index for index, kind in enumerate(self.kinds) if kind in ATTENTION_KINDS]

    @cached_property
    def recurrent_layers(self) -> list[int]:
        return [index for index, kind in enumerate(self.kinds) if kind in RECURRENT_KINDS]

    @cached_property
    def cache_indices(self) -> list[int | None]:
        """Each layer's index in the KV cache, or None if it keeps no rows there."""
        indices = itertools.count()
        return [next(indices) if kind in ATTENTION_KINDS else None for kind in self.kinds]

    def with_heads(self, kv_heads: int, q_heads: int, head_dim: int) -> "ModelSpec":
        """Returns a copy with the heads that a call has shown. Under tensor parallelism they are one rank's share."""
        shape = Shape.checked(layers=self.shape.layers, kv_heads=kv_heads, q_heads=q_heads, head_dim=head_dim)
        return dataclasses.replace(self, shape=shape)


def _layers(model_type: str, config: Any, kinds: Sequence[str]) -> tuple[tuple[str, ...], Shape]:
    """Gives the KV cache every attention layer, or if their heads differ, those of full attention."""
    if HEAD_FIELDS.isdisjoint(getattr(config, "per_layer_attributes", None) or ()):
        shape = Shape.of(config)
        shapes = [shape] * shape.layers
    else:
        shapes = [Shape.of(each) for each in config.per_layer_config]
    layers = list(zip([*kinds, *ATTENTION_KINDS[:1] * len(shapes)], shapes, strict=False))
    if len({shape for kind, shape in layers if kind in ATTENTION_KINDS}) > 1:
        layers = [(WINDOW if kind == "sliding_attention" else kind, shape) for kind, shape in layers]
    cached = [shape for kind, shape in layers if kind in ATTENTION_KINDS]
    if len(set(cached)) != 1:
        raise refusal(model_type, HEADS_DIFFER)
    return tuple(kind for kind, _ in layers), dataclasses.replace(cached[0], layers=len(cached))


def check_attention_interface(model_type: str, config: Any) -> None:
    """Refuses a model of transformers whose code cannot call our attention. It may silently ignore its cache."""
    if not type(config).__module__.startswith("transformers.") or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return
    if not hasattr(sys.modules[MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__module__], "ALL_ATTENTION_FUNCTIONS"):
        raise refusal(model_type, "it does not attend through transformers' attention interface")
