"""The attention hook: the functions registered as ``attn_implementation="sparse_kv"``, and the cache that feeds them.

transformers hands neither the attention nor the mask function its cache, so the cache sends word through what it
returns: a `Handoff` in place of keys and values, and `OUR_OFFSET` among the mask's sizes.
"""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol, cast

import torch
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from sparse_kv.core import native
from sparse_kv.core.options import layer_count
from sparse_kv.gpu import streams
from sparse_kv.models import window
from sparse_kv.models.patch import Pass
from sparse_kv.models.recurrent import RecurrentLayer, StateBuffers, WindowState
from sparse_kv.models.spec import HEADS_DIFFER, NOT_CAUSAL, WINDOW, ModelSpec, check_attention_interface, refusal
from sparse_kv.ops import prefill
from sparse_kv.ops.prefill import AttentionParams

logger = logging.getLogger("sparse_kv")

NAME = "sparse_kv"

# Arguments of attention functions that change the result, and that we do not implement.
REFUSED_ARGUMENTS = {
    "position_bias": "it adds position biases",
    "dropout": "dropout is on; call model.eval()",
    "output_attentions": "output_attentions needs every weight, which sparse attention never computes",
}


class _Offset(int):
    """A type of zero that only our cache layers return."""


OUR_OFFSET = _Offset(0)


class AttentionCall(NamedTuple):
    """One layer's call of attention. Tensors are [batch, tokens, heads, head_dim]."""

    layer: int  # in the KV cache, or for a layer that keeps only its window, in the model
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    params: AttentionParams
    mask: torch.Tensor | None  # bool [batch, all tokens so far]: what is not padding
    positions: torch.Tensor | None

    def packed(self) -> torch.Tensor:
        return window.pack(self.q, self.k, self.v, self.mask)

    def attend_window(self, buffers: StateBuffers, packed: torch.Tensor) -> torch.Tensor:
        """Attends some or all of the `packed` tokens, in a layer that keeps only its window."""
        state = cast(WindowState, buffers.layers[self.layer])
        return window.attend(state, packed, self.q.shape[2], self.q.shape[3], self.params)


class Target(Protocol):
    """The receiver of a model's attention calls: a SparseCache's session, or one step of a runner."""

    spec: ModelSpec
    max_length: int  # the most tokens that the cache may hold, or -1 for no limit

    def position(self) -> int:
        """Returns the number of tokens before this call, as transformers counts them."""

    def expect(self, tokens: int) -> None:
        """Announces a call of so many tokens, before its first layer."""

    def attend(self, call: AttentionCall) -> torch.Tensor:
        """Stores and attends one layer, and returns the output, shaped as the queries."""

    def attend_window(self, call: AttentionCall) -> torch.Tensor:
        """Attends a layer that keeps only its sliding window."""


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
        return self._target.max_length


class WindowLayer(AttentionLayer):
    """transformers' cache layer for a layer that keeps only its window. Assisted decoding records that one's past."""

    def __init__(self, target: Target, index: int, state: RecurrentLayer) -> None:
        super().__init__(target, index)
        self._state = state

    def activate_past_recording(self, **kwargs: Any) -> None:
        self._state.activate_past_recording()

    @property
    def record_past(self) -> bool:
        return bool(self._state.record_past)

    @record_past.setter
    def record_past(self, value: bool) -> None:
        self._state.record_past = value


def cache_layers(target: Target, buffers: StateBuffers) -> list[Any]:
    """Makes the layers of a transformers Cache."""
    attending = set(target.spec.attention_layers)

    def layer(at: int, kind: str) -> Any:
        if kind == WINDOW:
            return WindowLayer(target, at, buffers.layers[at])
        return AttentionLayer(target, at) if at in attending else buffers.layers.get(at) or RecurrentLayer(1)

    return [layer(*each) for each in enumerate(target.spec.kinds)]


class Handoff:
    """A layer's new keys and values on their way to our attention.

    It is no tensor, so that any other attention fails at once instead of attending to the new tokens alone.
    """

    def __init__(self, target: Target, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        self.target, self.layer, self.keys, self.values = target, layer, keys, values
        self.attended = False  # any further call is from a later layer that shares these keys and values

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    def repeat(self, *sizes: int) -> "Handoff":
        """Repeats the heads, as JetMoE does for its experts."""
        return Handoff(self.target, self.layer, self.keys.repeat(*sizes), self.values.repeat(*sizes))

    def to(self, device: torch.device) -> "Handoff":
        """Follows the queries of a layer that shares these keys and values. `attention` moves them."""
        return self if isinstance(device, torch.device) else self._refuse()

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


@dataclass(frozen=True)
class Mask:
    """Stands in for a mask, which would be as large as the context times the chunk."""

    real: torch.Tensor | None  # bool [batch, all tokens so far]: what is not padding
    sliding: int  # from the model's code, since a config can name a window that its model ignores

    def __getitem__(self, index: Any) -> "Mask":
        """Stands in for the mask of the last queries too, which are all that Gemma 4's shared layers may get."""
        return self


def mask(*, kv_offset: int = 0, attention_mask: torch.Tensor | None = None, **details: Any) -> Any:
    """Returns a Mask for our cache, and what sdpa takes for any other."""
    if kv_offset is not OUR_OFFSET:
        return sdpa_mask(kv_offset=kv_offset, attention_mask=attention_mask, **details)
    if details["q_length"] > 1 and (details.get("use_vmap") or _looks_ahead(details)):
        raise refusal(details["config"].model_type, "this input needs a mask that is not causal")
    return Mask(attention_mask, details.get("local_size") or 0)


def _looks_ahead(details: dict[str, Any]) -> bool:
    if streams.capturing(torch.device(details.get("device") or "cpu")) or native.listened_to():
        return False  # a step before the capture has been checked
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
        if ours and (isinstance(given, torch.Tensor) or given):
            raise refusal(model_type, reason)
    scale, sinks = options.get("scaling") or query.shape[-1] ** -0.5, options.get("s_aux")
    if sinks is not None and (hasattr(sinks, "device_mesh") or sinks.shape != query.shape[1:2]):
        raise refusal(model_type, "its learned sinks are not one for each of this rank's query heads")
    params = AttentionParams(scale, options.get("softcap") or 0.0, 0, sinks)
    if not ours:
        if causal:  # an image encoder never has a cache
            _warn_of_no_cache()
        if params.softcap or sinks is not None:
            return _plainly(query, key, value, attention_mask, params), None
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)  # type: ignore[no-any-return]
    if isinstance(attention_mask, torch.Tensor):
        raise ValueError(f"attention_mask has {attention_mask.dim()} axes, and SparseCache needs [batch, tokens]")
    return _through_cache(module, query, key, attention_mask, params, options).contiguous(), None


def _through_cache(
    module: Any, query: torch.Tensor, key: Handoff, given: Mask | None, params: AttentionParams, options: dict[str, Any]
) -> torch.Tensor:
    """Hands a call to its cache. A layer that shares another's keys and values stores them again, as its own."""
    spec, given = key.target.spec, given or Mask(None, options.get("sliding_window") or 0)
    at, key.attended = getattr(module, "layer_idx", key.layer) if key.attended else key.layer, True
    index, params = spec.cache_indices[at], params._replace(sliding=given.sliding)
    layers = layer_count(getattr(module, "config", None)) if index == 0 else None
    if layers not in (None, len(spec.kinds)):
        raise ValueError(f"the cache's config has {len(spec.kinds)} layers, and the model has {layers}")
    q, k, v = (x.transpose(1, 2).to(query) for x in (query, key.keys, key.values))  # autocast may mix dtypes
    if missing := k.shape[1] - q.shape[1]:  # the model wants only the last tokens' outputs
        q = torch.nn.functional.pad(q, (0, 0, 0, 0, missing, 0))
    call = AttentionCall(at if index is None else index, q, k, v, params, given.real, options.get("position_ids"))
    if index is None and (params.softcap or params.sinks is not None or not params.sliding or k.shape != v.shape):
        raise refusal(spec.model_type, HEADS_DIFFER)
    out = key.target.attend_window(call) if index is None else key.target.attend(call)
    return out[:, missing:] if missing else out


@functools.cache
def _warn_of_no_cache() -> None:
    logger.warning(
        "A model with sparse_kv's attention ran without a SparseCache, so it attended densely, as it would without "
        "sparse_kv. Call sparse_kv.prepare(model) and use generate, or pass a SparseCache."
    )


def _plainly(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: Any, params: AttentionParams) -> torch.Tensor:
    """Attends with a soft cap or sinks, which torch lacks, for other caches. No mask means what it means to sdpa."""
    if visible is None:
        visible = prefill.band(q.shape[2], k.shape[2], 0 if q.shape[2] > 1 else k.shape[2], 0, q.device)[None, None]
    elif visible.is_floating_point():
        visible = visible == 0
    rows = zip(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), visible.expand(len(q), -1, -1, -1), strict=True)
    return torch.stack([prefill.finish(prefill.masked(*row, params), params) for row in rows]).to(q.dtype)


class SparseAttention(Pass):
    """Switches a model that was loaded with another attention to ours."""

    def applies(self) -> bool:
        parts = self.model.config, self.model.config.get_text_config(decoder=True)
        return any(config._attn_implementation != NAME for config in parts)

    def apply(self) -> None:
        self._on_undo.callback(self.model.set_attn_implementation, self.model.config._attn_implementation)
        self.model.set_attn_implementation(NAME)


def _checking_first(choose: Callable[..., str]) -> Callable[..., str]:
    """Wraps the method by which a new model accepts an attention's name, which takes any that is registered.

    A model that cannot call ours would then fail with a KeyError, or misread the masks.
    """

    @functools.wraps(choose)
    def checked(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
        if requested_attention == NAME:
            check_attention_interface(model.config.model_type, model.config.get_text_config(decoder=True))
        return choose(model, requested_attention, *args, **kwargs)

    return checked


PreTrainedModel.get_correct_attn_implementation = _checking_first(PreTrainedModel.get_correct_attn_implementation)
AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, mask)
