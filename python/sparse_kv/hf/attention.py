"""The attention and mask functions registered as ``attn_implementation="sparse_kv"``.

transformers hands neither of them the cache, so the cache sends word through what it returns: `Handoff` in place
of keys and values, and `OUR_OFFSET` among the mask's sizes.
"""

from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from sparse_kv.hf.support import refusal
from sparse_kv.ops import prefill
from sparse_kv.ops.prefill import Scoring

if TYPE_CHECKING:
    from sparse_kv.hf.session import Session

NAME = "sparse_kv"
# Arguments of attention functions that change the result, and that we do not implement.
REFUSED_ARGUMENTS = {
    "s_aux": "it uses learned attention sinks",
    "position_bias": "it adds position biases",
    "dropout": "dropout is on; call model.eval()",
    "output_attentions": "output_attentions needs every weight, which sparse attention never computes",
}


class _Offset(int):
    pass


OUR_OFFSET = _Offset(0)


class Handoff:
    """A layer's new keys and values on their way to our attention.

    It is no tensor, so that any other attention fails at once instead of attending to the new tokens alone.
    """

    def __init__(self, session: "Session", layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        self.session, self.layer, self.keys, self.values = session, layer, keys, values

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    def __getitem__(self, index: Any) -> NoReturn:
        self._refuse()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))._refuse()

    def _refuse(self) -> NoReturn:
        raise RuntimeError(
            f'SparseCache needs a model loaded with attn_implementation="{NAME}". If this one was, the model type '
            f"'{self.session.traits.model_type}' reads its cache outside attention, and is not supported"
        )


class Mask(NamedTuple):
    """Stands in for a mask, which would be as large as the context times the chunk."""

    real: torch.Tensor | None  # bool [batch, all tokens so far]: what is not padding
    sliding: int  # from the model's code, since a config can name a window that its model ignores


def mask(*, kv_offset: int = 0, attention_mask: torch.Tensor | None = None, **details: Any) -> Any:
    if kv_offset is not OUR_OFFSET:
        return sdpa_mask(kv_offset=kv_offset, attention_mask=attention_mask, **details)
    if details["q_length"] > 1 and (details.get("use_vmap") or _looks_ahead(details)):
        raise refusal(details["config"].model_type, "this input needs a mask that is not causal")
    return Mask(attention_mask, details.get("local_size") or 0)


def _looks_ahead(details: dict[str, Any]) -> bool:
    rows = torch.arange(details["batch_size"], device=details.get("device"))[:, None]
    queries = torch.arange(details["q_length"] - 1, device=rows.device) + details["q_offset"]
    return bool(details["mask_function"](rows, rows.new_zeros(1), queries, queries + 1).any())


def attention(
    module: torch.nn.Module, query: torch.Tensor, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, tokens, head_dim], and returns [batch, tokens, heads, head_dim]."""
    ours = isinstance(key, Handoff)
    for name, reason in REFUSED_ARGUMENTS.items():
        given = options.get(name)
        if (ours or name == "s_aux") and (isinstance(given, torch.Tensor) or given):
            raise refusal(getattr(getattr(module, "config", None), "model_type", type(module).__name__), reason)
    scoring = Scoring(options.get("scaling") or query.shape[-1] ** -0.5, options.get("softcap") or 0.0)
    if not ours:
        if scoring.softcap:
            return _soft_capped(query, key, value, attention_mask, scoring), None
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)  # type: ignore[no-any-return]
    if isinstance(attention_mask, torch.Tensor):
        raise ValueError(f"attention_mask has {attention_mask.dim()} axes, and SparseCache needs [batch, tokens]")
    real, sliding = attention_mask or Mask(None, options.get("sliding_window") or 0)
    layers = getattr(getattr(module, "config", None), "num_hidden_layers", None) if key.layer == 0 else None
    if layers not in (None, key.session.model_layers):
        raise ValueError(f"the cache's config has {key.session.model_layers} layers, and the model has {layers}")
    q, k, v = (x.transpose(1, 2) for x in (query, key.keys, key.values))
    return key.session.attend(
        key.layer, q, k, v, scoring._replace(sliding=sliding), real, options.get("position_ids")
    ), None


def _soft_capped(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: Any, scoring: Scoring) -> torch.Tensor:
    """For other caches, since torch's attention has no soft cap. No mask means what it means to sdpa."""
    if visible is None:
        visible = prefill.band(q.shape[2], k.shape[2], 0 if q.shape[2] > 1 else k.shape[2], 0, q.device)[None, None]
    elif visible.is_floating_point():
        visible = visible == 0
    rows = zip(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), visible.expand(len(q), -1, -1, -1), strict=True)
    return torch.stack([prefill.masked(*row, scoring)[0] for row in rows]).to(q.dtype)


def register() -> None:
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, mask)
