"""What a model's config says about its attention, and which models are refused."""

from dataclasses import dataclass
from typing import Any

LAYER_TYPES = ("full_attention", "sliding_attention")
# Layers that keep a state of fixed size, and layers that keep nothing.
STATE_TYPES = ("conv", "linear_attention")
IDLE_TYPES = ("mlp", "moe")
# Config fields that, when set, mean attention which is not a causal softmax over one key and value per token.
UNSUPPORTED = {
    "is_encoder_decoder": "it has an encoder",
    "kv_lora_rank": "it uses latent attention",
    "alibi": "it adds ALiBi biases",
    "attention_chunk_size": "it uses chunked attention",
    "num_kv_shared_layers": "its layers share keys and values",
    "use_bidirectional_attention": "its attention is not causal",
}
REFUSED_TYPES = {
    "jamba": "its Mamba layers forget their state at each chunk",
    "recurrent_gemma": "it keeps its state outside the cache",
}


def refusal(model_type: str, reason: str) -> ValueError:
    return ValueError(f"sparse_kv does not support the model type '{model_type}': {reason}")


@dataclass(frozen=True)
class Traits:
    model_type: str
    rope_switch: int | None  # LongRoPE uses another table in any call that reaches past this many positions
    rope_reads_positions: bool  # on the host, which a CUDA graph cannot hold
    drops_cache: bool  # the model's generate discards a cache whose truth value is True, to read the prompt again
    kinds: tuple[str, ...] = ()  # of the layers, where some are not attention
    states_per_layer: int = 1

    @classmethod
    def of(cls, config: Any) -> "Traits":
        name = getattr(config, "model_type", type(config).__name__)
        text = config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config
        for field, reason in UNSUPPORTED.items():
            if getattr(config, field, None) or getattr(text, field, None):
                raise refusal(name, reason)
        if name in REFUSED_TYPES:
            raise refusal(name, REFUSED_TYPES[name])
        kinds = getattr(text, "layer_types", None) or ()
        if unknown := sorted(set(kinds) - {*LAYER_TYPES, *STATE_TYPES, *IDLE_TYPES}):
            raise refusal(name, f"it has {' and '.join(unknown)} layers")
        if kinds and set(kinds).isdisjoint(LAYER_TYPES):
            raise refusal(name, "it has no attention layers")
        rope = getattr(text, "rope_parameters", None) or {}
        return cls(
            name,
            rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None,
            any(kind in str(rope) for kind in ("dynamic", "longrope")),
            name.startswith("phi") and hasattr(text, "original_max_position_embeddings"),
            () if set(kinds) <= set(LAYER_TYPES) else tuple(kinds),
            getattr(text, "number_of_conv_states", 1),
        )

    def layers(self, kinds: tuple[str, ...]) -> list[int]:
        """The indices of a hybrid model's layers of these kinds."""
        return [index for index, kind in enumerate(self.kinds) if kind in kinds]
