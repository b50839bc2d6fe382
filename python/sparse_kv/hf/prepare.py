"""`prepare`: setting a transformers model up so that plain `generate` and `pipeline` run as fast as the engine."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

from sparse_kv.hf import caller
from sparse_kv.hf.cache import SparseCache
from sparse_kv.hf.decode_step import DecodeStep
from sparse_kv.hf.session import MAX_UNANNOUNCED_DRAFT, Session
from sparse_kv.models.forward import cache_keyword, chunk_edges
from sparse_kv.models.linear_attention import warn_of_missing_kernels
from sparse_kv.models.packed_recurrence import PackedRecurrence
from sparse_kv.models.passes import apply_passes
from sparse_kv.models.probe import follows_positions
from sparse_kv.models.spec import ModelSpec

CACHE_KEYWORDS = ("cache", "past_key_values")
# The arguments of a call that can be taken apart. With any other, such as images or labels, it is run as it is.
PLAIN = {*CACHE_KEYWORDS, "input_ids", "attention_mask", "position_ids", "use_cache", "return_dict", "logits_to_keep"}


def prepare(model: Any, **cache_options: Any) -> Any:
    """Sets a model up for long contexts, and returns it. `cache_options` are SparseCache's.

    Each `generate` or `pipeline` call that brings no cache gets a new SparseCache. Prompts are read in chunks. Steps
    are fused, and on a GPU replay a CUDA graph. On a CPU a 16-bit model keeps its matrices, and computes in float32.
    """
    if not isinstance(model, GenerationMixin):
        raise TypeError(f"model is a {type(model).__name__}, and needs a transformers model that can generate")
    options: dict[str, Any] = {"extend_tokens": MAX_UNANNOUNCED_DRAFT, "gpu_cache_gb": "auto"} | cache_options
    SparseCache(model.config, **options)
    if isinstance(getattr(model.generate, "func", None), _Prepared):
        model.generate.func.options = options
        return model
    spec = ModelSpec.of(model.config)
    apply_passes(model.eval(), spec, skip=(PackedRecurrence,))
    warn_of_missing_kernels(model.device, model.modules())
    prepared = _Prepared(options, follows_positions(model, spec))
    model.generate = functools.update_wrapper(functools.partial(prepared, model.generate, model), model.generate)
    model.forward = functools.update_wrapper(functools.partial(prepared.forward, model.forward, model), model.forward)
    return model


class _Prepared:
    """Wraps one model's `generate` and `forward`, and tells the cache of each call."""

    def __init__(self, options: dict[str, Any], replays: bool) -> None:
        self.options, self.replays = options, replays
        self._steps = weakref.WeakKeyDictionary[SparseCache, DecodeStep]()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Prepared":
        return _Prepared(self.options, self.replays)  # the graphs hold the original's weights

    def __call__(self, generate: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        """Generates, with a SparseCache unless the caller has chosen otherwise."""
        config = kwargs.get("generation_config") or (args[1] if len(args) > 1 else None) or model.generation_config
        chosen = any(kwargs.get(name) is not None for name in (*CACHE_KEYWORDS, "cache_implementation"))
        if not chosen and kwargs.get("use_cache") is not False:
            kwargs = {name: value for name, value in kwargs.items() if name not in CACHE_KEYWORDS}
            kwargs[cache_keyword()] = SparseCache(model.config, **self.options)
        if (cache := _our_cache(kwargs)) is None:
            return generate(*args, **kwargs)
        session = cache._session
        if session.spec.takes_images and cache.get_seq_length():
            caller.restore_offsets(model, session.inputs.offsets)
        # Some published configs turn the cache off, or name one of transformers' own.
        defaults = [config, model.generation_config]
        kwargs |= {"use_cache": True} if any(x.use_cache is False for x in defaults) else {}
        kwargs |= {"cache_implementation": None} if any(x.cache_implementation for x in defaults) else {}
        prompts = (*args[:1], kwargs.get("inputs"), kwargs.get("input_ids"))
        with session.generating(next((x for x in prompts if _is_matrix(x)), None)):
            return generate(*args, **kwargs)

    def forward(self, forward: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        """Replays a graph for one token, takes a long prompt in chunks, and passes any other call on."""
        if len(args) == 1 and "input_ids" not in kwargs:
            kwargs["input_ids"], args = args[0], ()
        if (cache := _our_cache(kwargs, args)) is None:
            return forward(*args, **kwargs)
        ids: Any = kwargs.get("input_ids")
        plain = not args and _is_plain(kwargs)
        tokens = ids.shape[1] if _is_matrix(ids) else 0
        if plain and tokens == 1 and self.replays and _continues(cache._session, kwargs):
            if cache not in self._steps:
                self._steps[cache] = DecodeStep(model, weakref.proxy(cache), cache._session, replays=True)
            return CausalLMOutputWithPast(logits=self._steps[cache](ids)[:, None].clone(), **{cache_keyword(): cache})
        with cache._session.called_by(model, tokens):
            return _in_chunks(forward, cache._session, kwargs) if plain and tokens > 1 else forward(*args, **kwargs)


def _our_cache(kwargs: dict[str, Any], args: tuple[Any, ...] = ()) -> SparseCache | None:
    return next((x for x in (*args, *map(kwargs.get, CACHE_KEYWORDS)) if isinstance(x, SparseCache)), None)


def _is_matrix(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dim() == 2


def _is_plain(kwargs: dict[str, Any]) -> bool:
    """Returns whether a call has only arguments that chunks and graphs can follow."""
    others = any(name not in PLAIN and value is not None and value is not False for name, value in kwargs.items())
    mask = kwargs.get("attention_mask")
    return not others and kwargs.get("return_dict") is not False and (mask is None or _is_matrix(mask))


def _continues(session: Session, kwargs: dict[str, Any]) -> bool:
    """Returns whether a graph can take a call: it is each sequence's next token, at the position that follows."""
    ids, mask, positions = kwargs["input_ids"], kwargs.get("attention_mask"), kwargs.get("position_ids")
    if not session.replayable(ids.device) or len(ids) != len(session.sequences) or torch.is_grad_enabled():
        return False
    session.conclude()  # where the last layer is recurrent, the previous call has not been counted yet
    seen, lengths = session.position(), session.next_positions()
    if not seen or (mask is not None and (mask.shape != (len(ids), seen + 1) or not all(mask[:, -1].tolist()))):
        return False
    given = [seen + offset for offset in session.offsets()] if positions is None else positions.flatten().tolist()
    return given == lengths * (len(given) // len(lengths)) != []


def _in_chunks(forward: Callable[..., Any], session: Session, kwargs: dict[str, Any]) -> Any:
    """Reads a prompt whose last logits alone are wanted, without any tokens that the cache has already."""
    ids, keep = kwargs["input_ids"], kwargs.get("logits_to_keep")
    if not isinstance(keep, int) or keep < 1:
        return forward(**kwargs)
    count, first = ids.shape[1], session.repeated(ids.shape[1])
    least = max(keep, session.options.extend_tokens) + 1  # or the last chunk would pass for a question
    for begin, end in itertools.pairwise(chunk_edges(first, count, ids.device, session.spec, least)):
        part = {"input_ids": ids[:, begin:end], "logits_to_keep": keep if end == count else 1}
        if (mask := kwargs.get("attention_mask")) is not None:
            part["attention_mask"] = mask[:, : mask.shape[1] - (count - end)]
        if (positions := kwargs.get("position_ids")) is not None:
            part["position_ids"] = positions[..., begin:end]
        with session.followed_by(count - end):
            output = forward(**kwargs | part)
    return output
