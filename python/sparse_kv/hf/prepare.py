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
from sparse_kv.hf.session import MAX_UNANNOUNCED_DRAFT
from sparse_kv.models.forward import cache_keyword, chunk_edges
from sparse_kv.models.linear_attention import warn_of_missing_kernels
from sparse_kv.models.passes import apply_passes
from sparse_kv.models.probe import follows_positions
from sparse_kv.models.runner import PackedRecurrence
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
    warn_of_missing_kernels(model)
    prepared = _Prepared(options, follows_positions(model, spec))
    model.generate = functools.update_wrapper(functools.partial(prepared, model.generate, model), model.generate)
    model.forward = functools.update_wrapper(functools.partial(prepared.forward, model.forward, model), model.forward)
    return model


class _Prepared:
    """What stands before one model's `generate` and `forward`."""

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
        if (cache := _our_cache(kwargs)) is not None:
            if cache._session.spec.takes_images and cache.get_seq_length():
                caller.restore_offsets(model, cache._session.inputs.offsets)
            # Some published configs turn the cache off, or name one of transformers' own.
            defaults = [config, model.generation_config]
            kwargs |= {"use_cache": True} if any(x.use_cache is False for x in defaults) else {}
            kwargs |= {"cache_implementation": None} if any(x.cache_implementation for x in defaults) else {}
        return generate(*args, **kwargs)

    def forward(self, forward: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        """Replays a graph for one token, takes a long prompt in chunks, and passes any other call on."""
        if len(args) == 1 and "input_ids" not in kwargs:
            kwargs["input_ids"], args = args[0], ()
        cache = _our_cache(kwargs)
        ids, mask = kwargs.get("input_ids"), kwargs.get("attention_mask")
        others = any(name not in PLAIN and value is not None and value is not False for name, value in kwargs.items())
        if cache is None or args or others or ids is None or kwargs.get("return_dict") is False:
            return forward(*args, **kwargs)
        if ids.dim() != 2 or not (mask is None or (isinstance(mask, torch.Tensor) and mask.dim() == 2)):
            return forward(**kwargs)
        if ids.shape[1] > 1:
            return _in_chunks(forward, cache, kwargs)
        if not (self.replays and _can_replay(cache, ids, mask, kwargs.get("position_ids"))):
            return forward(**kwargs)
        if cache not in self._steps:
            self._steps[cache] = DecodeStep(model, weakref.proxy(cache), cache._session, replays=True)
        return CausalLMOutputWithPast(logits=self._steps[cache](ids)[:, None].clone(), **{cache_keyword(): cache})


def _our_cache(kwargs: dict[str, Any]) -> SparseCache | None:
    return next((x for name in CACHE_KEYWORDS if isinstance(x := kwargs.get(name), SparseCache)), None)


def _can_replay(
    cache: SparseCache, ids: torch.Tensor, mask: torch.Tensor | None, positions: torch.Tensor | None
) -> bool:
    """Whether a call is the next token of each sequence, at the position that a graph would give it."""
    session = cache._session
    if not (ids.is_cuda and session.replayable and len(ids) == len(session.sequences)) or torch.is_grad_enabled():
        return False
    seen, lengths = session.position(), session.next_positions()
    if not seen or (mask is not None and (mask.shape != (len(ids), seen + 1) or not all(mask[:, -1].tolist()))):
        return False
    given = [seen + offset for offset in session.offsets()] if positions is None else positions.flatten().tolist()
    return given == lengths * (len(given) // len(lengths)) != []


def _in_chunks(forward: Callable[..., Any], cache: SparseCache, kwargs: dict[str, Any]) -> Any:
    """Reads a prompt whose last logits alone are wanted, without any tokens that the cache has already."""
    ids, keep, session = kwargs["input_ids"], kwargs.get("logits_to_keep"), cache._session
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
