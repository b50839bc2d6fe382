"""The attention hook: the functions registered as ``attn_implementation="sparse_kv"``, and the cache that feeds them.

transformers hands neither the attention nor the mask function its cache, so the cache sends word through what it
returns: a `Handoff` in place of keys and values, and `OUR_OFFSET` among the mask's sizes.
"""

import functools
import logging
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import CacheLayerMixin
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from sparse_kv.gpu import streams
from sparse_kv.models.recurrent import RecurrentLayer, StateBuffers
from sparse_kv.models.spec import NOT_CAUSAL, ModelSpec, refusal
from sparse_kv.ops import prefill
from sparse_kv.ops.prefill import AttentionParams

logger = logging.getLogger("sparse_kv")

NAME = "sparse_kv"

# Arguments of attention functions that change the result, and that we do not implement.
REFUSED_ARGUMENTS = {
    "s_aux": "it uses learned attention sinks",
    "position_bias": "it adds position biases",
    "dropout": "dropout is on; call model.eval()",
    "output_attentions": "output_attentions needs every weight, which sparse attention never computes",
}


class _Offset(int):
    """A type of zero that only our cache layers return."""


OUR_OFFSET = _Offset(0)


class AttentionCall(NamedTuple):
    """One layer's call of attention. Tensors are [batch, tokens, heads, head_dim]."""

    layer: int  # in the KV cache
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    params: AttentionParams
    mask: torch.Tensor | None  # bool [batch, all tokens so far]: what is not padding
    positions: torch.Tensor | None


class Target(Protocol):
    """What the hook passes a model's attention on to."""

    spec: ModelSpec

    def position(self) -> int:
        """The tokens before this call, as transformers counts them."""

    def max_length(self) -> int:
        """The most tokens, or -1."""

    def expect(self, tokens: int) -> None:
        """Hears of a call before its first layer."""

    def attend(self, call: AttentionCall) -> torch.Tensor:
        """Returns the output, shaped as the queries."""


class AttentionLayer(CacheLayerMixin):
    """transformers' cache layer for an attention layer. It keeps nothing, and hands new rows on to a target."""

    is_croppable = True
    is_sliding = False  # every layer keeps all its tokens, so that it can rewind
    supports_early_init = False

    def __init__(self, target: Target, index: int) -> None:
        super().__init__()
        self._target, self._index = target, index

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Does nothing, since blocks are taken as tokens arrive."""

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        handoff = Handoff(self._target, self._index, key_states, value_states)
        return handoff, handoff

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        self._target.expect(query_length)
        return self._target.position() + query_length, OUR_OFFSET

    def get_seq_length(self) -> int:
        return self._target.position()

    def get_max_length(self) -> int:
        return self._target.max_length()


def cache_layers(target: Target, buffers: StateBuffers) -> list[Any]:
    """Makes the layers of a transformers Cache."""
    return [
        (buffers.layers.get(at) or RecurrentLayer(1))
        if x.cache_index is None
        else AttentionLayer(target, x.cache_index)
        for at, x in enumerate(target.spec.layers)
    ]


class Handoff:
    """A layer's new keys and values on their way to our attention.

    It is no tensor, so that any other attention fails at once instead of attending to the new tokens alone.
    """

    def __init__(self, target: Target, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        self.target, self.layer, self.keys, self.values = target, layer, keys, values

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    def repeat(self, *sizes: int) -> "Handoff":
        """Repeats the heads, as JetMoE does for its experts."""
        return Handoff(self.target, self.layer, self.keys.repeat(*sizes), self.values.repeat(*sizes))

    def __getitem__(self, index: Any) -> NoReturn:
        self._refuse()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))._refuse()

    def _refuse(self) -> NoReturn:
        raise RuntimeError(
            f'SparseCache needs a model loaded with attn_implementation="{NAME}". If this one was, the model type '
            f"'{self.target.spec.model_type}' reads its cache outside attention, and is not supported"
        )


class Mask(NamedTuple):
    """Stands in for a mask, which would be as large as the context times the chunk."""

    real: torch.Tensor | None  # bool [batch, all tokens so far]: what is not padding
    sliding: int  # from the model's code, since a config can name a window that its model ignores


def mask(*, kv_offset: int = 0, attention_mask: torch.Tensor | None = None, **details: Any) -> Any:
    """Returns a Mask for our cache, and what sdpa takes for any other."""
    if kv_offset is not OUR_OFFSET:
        return sdpa_mask(kv_offset=kv_offset, attention_mask=attention_mask, **details)
    if details["q_length"] > 1 and (details.get("use_vmap") or _looks_ahead(details)):
        raise refusal(details["config"].model_type, "this input needs a mask that is not causal")
    return Mask(attention_mask, details.get("local_size") or 0)


def _looks_ahead(details: dict[str, Any]) -> bool:
    if streams.capturing(torch.device(details.get("device") or "cpu")):
        return False  # the step before the capture has been checked
    rows = torch.arange(details["batch_size"], device=details.get("device"))[:, None]
    queries = torch.arange(details["q_length"] - 1, device=rows.device) + details["q_offset"]
    return bool(details["mask_function"](rows, rows.new_zeros(1), queries, queries + 1).any())


def attention(
    module: torch.nn.Module, query: torch.Tensor, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Attends, through our cache if the call has one.

    Takes [batch, heads, tokens, head_dim], and returns [batch, tokens, heads, head_dim].
    """
    ours, causal = isinstance(key, Handoff), getattr(module, "is_causal", True)
    model_type = getattr(getattr(module, "config", None), "model_type", type(module).__name__)
    if not (causal or isinstance(attention_mask, Mask)) and model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise refusal(model_type, NOT_CAUSAL)  # such as BERT, which then ignores its cache
    for name, reason in REFUSED_ARGUMENTS.items():
        given = options.get(name)
        if (ours or name == "s_aux") and (isinstance(given, torch.Tensor) or given):
            raise refusal(model_type, reason)
    params = AttentionParams(options.get("scaling") or query.shape[-1] ** -0.5, options.get("softcap") or 0.0)
    if not ours:
        if causal:  # an image encoder never has a cache
            _warn_of_no_cache()
        if params.softcap:
            return _soft_capped(query, key, value, attention_mask, params), None
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)  # type: ignore[no-any-return]
    if isinstance(attention_mask, torch.Tensor):
        raise ValueError(f"attention_mask has {attention_mask.dim()} axes, and SparseCache needs [batch, tokens]")
    real, sliding = attention_mask or Mask(None, options.get("sliding_window") or 0)
    layers = getattr(getattr(module, "config", None), "num_hidden_layers", None) if key.layer == 0 else None
    if layers not in (None, len(key.target.spec.layers)):
        raise ValueError(f"the cache's config has {len(key.target.spec.layers)} layers, and the model has {layers}")
    q, k, v = (x.transpose(1, 2).to(query.dtype) for x in (query, key.keys, key.values))  # autocast may mix dtypes
    call = AttentionCall(key.layer, q, k, v, params._replace(sliding=sliding), real, options.get("position_ids"))
    return key.target.attend(call).contiguous(), None


@functools.cache
def _warn_of_no_cache() -> None:
    logger.warning(
        "A model with sparse_kv's attention ran without a SparseCache, so it attended densely, as it would without "
        "sparse_kv. Call sparse_kv.prepare(model) and use generate, or pass a SparseCache."
    )


def _soft_capped(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: Any, params: AttentionParams
) -> torch.Tensor:
    """Attends with a soft cap, which torch lacks, for other caches. No mask means what it means to sdpa."""
    if visible is None:
        visible = prefill.band(q.shape[2], k.shape[2], 0 if q.shape[2] > 1 else k.shape[2], 0, q.device)[None, None]
    elif visible.is_floating_point():
        visible = visible == 0
    rows = zip(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), visible.expand(len(q), -1, -1, -1), strict=True)
    return torch.stack([prefill.masked(*row, params)[0] for row in rows]).to(q.dtype)


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, mask)
