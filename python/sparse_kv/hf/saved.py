"""A SparseCache, to and from a saved file (docs/format.md)."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from sparse_kv import saved_rows
from sparse_kv.core import checks, identity, memory
from sparse_kv.core.options import Shape
from sparse_kv.core.saved import STORAGE
from sparse_kv.core.saved_layer import ascending, integers
from sparse_kv.core.tensor_file import Reader, Source
from sparse_kv.hf.saved_origin import KEPT_ARGUMENTS
from sparse_kv.hf.session import Session
from sparse_kv.ops.prefill import Scoring

if TYPE_CHECKING:
    from sparse_kv.hf.cache import SparseCache

STATE_PREFIX = "state."
Loaded = TypeVar("Loaded", bound="SparseCache")


def _decoder(model: Any) -> Any:
    """The part of a model that makes keys and values: neither the output head nor a vision tower."""
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        raise TypeError(f"model is a {type(model).__name__}, and needs a transformers model")
    return getattr(model, "get_decoder", lambda: model)()


@memory.reported
def save(session: Session, path: Any, model: Any, token_ids: Any, notes: Mapping[str, Any] | None = None) -> None:
    """`notes` are for the command, and say nothing about the cache."""
    path, origin, attention = checks.path("path", path), session.origin, session.attention
    if attention is None or not session.seen:
        raise RuntimeError("the cache is empty; run a prompt through the model before saving it")
    if model is None and (model := origin.model and origin.model()) is None:
        raise RuntimeError("the model that filled this cache is gone, and a file must identify it; pass it as model=")
    session.recover()
    decoder, lengths = _decoder(model), session.lengths()
    if any(stored < length for stored, length in zip(saved_rows.stored_lengths(attention), lengths, strict=True)):
        raise RuntimeError("a decode step has failed; truncate the cache to before it, and save again")
    tensors = {f"{b}.padding": integers(pads) for b, pads in enumerate(session.pads)}
    tensors |= {STATE_PREFIX + name: Source.of(state) for name, state in session.states.tensors().items()}
    if token_ids is not None:
        checks.tensor("token_ids", token_ids, (len(lengths), session.seen), (torch.int64, torch.int32), None)
    if (ids := origin.token_ids if token_ids is None else token_ids) is not None:
        tensors["token_ids"] = Source.of(ids.long())
    policy = session.options.policy
    facts = {
        "settings": identity.settings(decoder.config),
        "weights": identity.weights(decoder),
        "session": {
            "arguments": {name: _plain(value) for name, value in origin.arguments.items()},
            "policy": None if policy is None else repr(policy),
            "tokens": session.seen,
            "steps": session.steps,
            "judged": session.judged,
            "long_rope": session.inputs.long_rope,
            "scorings": [_plain_scoring(session.scorings[layer]) for layer in range(session.shape.layers)],
        },
        "notes": dict(notes or {}),
    }
    saved_rows.save(path, attention, lengths, facts, tensors)


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


def _plain_scoring(scoring: Scoring) -> dict[str, float]:
    return {"scale": float(scoring.scale), "softcap": float(scoring.softcap), "sliding": int(scoring.sliding)}


@memory.reported
def load(make: Callable[..., Loaded], path: Any, model: Any, options: Mapping[str, Any]) -> Loaded:
    """`options` replace the constructor's arguments that the file records."""
    decoder = _decoder(model)
    with Reader(checks.path("path", path)) as reader:
        if "session" not in reader.facts:
            raise reader.refusal("was not saved by a SparseCache, so nothing in it identifies the model's weights")
        identity.check_settings(reader, decoder.config)
        identity.check_weights(reader, decoder)
        make(model.config)  # so that a model which is not supported is not blamed on the file
        with reader.parsing():
            facts, storage = reader.facts["session"], reader.facts["storage"]
            arguments = {name: value for name, value in facts["arguments"].items() if name in KEPT_ARGUMENTS}
            arguments |= {name: storage[name] for name in STORAGE}
            make(model.config, **arguments)
            if facts["policy"] is not None and "policy" not in options:
                raise reader.refusal(f"was saved with the policy {facts['policy']}; pass it, or None, as policy=")
        cache = make(model.config, **{**arguments, **options})
        _restore(cache._session, reader, decoder)
    return cache


def _restore(session: Session, reader: Reader, decoder: Any) -> None:
    weight = next(weight for weight in decoder.parameters() if weight.is_floating_point())
    device = checks.device("the model's device", weight.device)
    with reader.parsing():
        facts = reader.facts["session"]
        shape = Shape.checked(**{each.name: reader.facts["storage"][each.name] for each in dataclasses.fields(Shape)})
        seen, steps = checks.integer("tokens", facts["tokens"], 1), checks.integer("steps", facts["steps"])
        judged, long_rope = (checks.flag(name, facts[name]) for name in ("judged", "long_rope"))
        scorings = {layer: _scoring(**facts["scorings"][layer]) for layer in range(session.shape.layers)}
        count = checks.integer("sequences", reader.facts["sequences"], 1, len(reader.names()))
    q, k = (weight.new_empty(count, 0, heads, shape.head_dim) for heads in (session.shape.q_heads, shape.kv_heads))
    rows = saved_rows.SavedRows(reader, session.open(q, k), device)
    for b, length in enumerate(rows.sequences.lengths):
        session.pads[b] = reader.integers(f"{b}.padding", seen)
        if not ascending(session.pads[b], 0, seen) or length + len(session.pads[b]) != seen:
            raise reader.damage(f"the tokens and the padding of sequence {b} do not add up to {seen}")
    ids = reader.whole("token_ids") if "token_ids" in reader.names() else None
    if ids is not None and not (
        ids.dtype == torch.int64 and ids.dim() == 2 and len(ids) == count and ids.shape[1] <= seen
    ):
        raise reader.damage(f"its token_ids are {list(ids.shape)}, for {count} sequences of {seen} tokens")
    names = [name for name in reader.names() if name.startswith(STATE_PREFIX)]
    states = {name.removeprefix(STATE_PREFIX): reader.whole(name) for name in names}
    if not all(len(state) == count and state.dtype in checks.FLOATS for state in states.values()):
        raise reader.damage(f"its recurrent state is not floats for {count} sequences")
    rows.fill()
    session.seen, session.steps, session.judged, session.scorings = seen, steps, judged, scorings
    session.inputs.long_rope = long_rope
    with reader.parsing():
        session.states.restore(states, seen, device)
    session.origin = dataclasses.replace(session.origin, model=weakref.ref(decoder), token_ids=ids)


def _scoring(scale: float, softcap: float, sliding: int) -> Scoring:
    if not (math.isfinite(scale) and 0 <= softcap < math.inf):
        raise ValueError(f"a layer has the scale {scale} and the soft cap {softcap}")
    return Scoring(scale, softcap, checks.integer("sliding", sliding))
