"""Trial passes through a model, which show what its config does not."""

import inspect
from typing import Any, NamedTuple

import torch

from sparse_kv.models.forward import cache_keyword
from sparse_kv.models.hook import AttentionCall
from sparse_kv.models.recurrent import StateBuffers
from sparse_kv.models.runner import Attend, StepCache
from sparse_kv.models.spec import HEADS_DIFFER, VALUES_DIFFER, ModelSpec, refusal
from sparse_kv.ops.prefill import AttentionParams

# Trials are compared over the first layers, and loosely, since a GPU's experts may round differently each time.
COMPARED_LAYERS, TOLERANCE = 4, 0.03


class ModelProfile(NamedTuple):
    """The sizes and attention parameters that a trial pass finds, and that a model's config does not give."""

    spec: ModelSpec  # with this rank's heads
    params: dict[int, AttentionParams]  # by the cache's layer
    state_bytes: int  # of one sequence's recurrent state
    vocab_size: int
    state_dtypes: dict[str, torch.dtype]  # of its parts


@torch.no_grad()
def run_trial(
    model: Any, spec: ModelSpec, tokens: int = 2, *, past: int = 0, attend: Attend | None = None, **inputs: Any
) -> tuple[list[AttentionCall], StateBuffers, torch.Tensor]:
    """Runs tokens through a model, whose cache claims `past` of them. Returns its attention calls, state and logits.

    `attend` takes the calls in place of the list, which would keep their tensors.
    """
    calls: list[AttentionCall] = []

    def record(call: AttentionCall) -> torch.Tensor:
        calls.append(call)
        return call.q.new_zeros(call.q.shape)

    # Special tokens lie at the ends of a vocabulary, and padding's embedding may be zero.
    buffers, token = StateBuffers(spec), model.get_input_embeddings().num_embeddings // 3
    ids = torch.full((1, tokens), token, device=model.device)
    inputs.setdefault("position_ids", torch.arange(tokens, device=model.device)[None])
    inputs[cache_keyword()] = StepCache(spec, attend or record, buffers, past)
    return calls, buffers, model(input_ids=ids, use_cache=True, **inputs).logits


def probe(model: Any, spec: ModelSpec) -> ModelProfile:
    """Runs a token through a model, and refuses it unless each layer is one attention, one recurrence or neither."""
    calls, buffers, logits = run_trial(model, spec, 1)
    if [call.layer for call in calls] != list(range(len(spec.attention_layers))):
        raise refusal(spec.model_type, "its layers do not each attend once through transformers' attention interface")
    if not all(layer.tensors() for layer in buffers.layers.values()):
        raise refusal(spec.model_type, "it keeps its recurrent state outside the cache")
    if any(call.v.shape != call.k.shape for call in calls):
        raise refusal(spec.model_type, VALUES_DIFFER)
    if len(set(heads := [(call.k.shape[2], *call.q.shape[2:]) for call in calls])) > 1:
        raise refusal(spec.model_type, HEADS_DIFFER)
    state = buffers.read(1)[0]
    state_bytes, dtypes = sum(x.nbytes for x in state.values()), {name: x.dtype for name, x in state.items()}
    params = {call.layer: call.params for call in calls}
    return ModelProfile(spec.with_heads(*heads[0]), params, state_bytes, logits.shape[-1], dtypes)


def check_packable(model: Any, spec: ModelSpec) -> None:
    """Refuses a model that cannot take several sequences laid end to end."""
    if not follows_positions(model, spec):
        raise refusal(spec.model_type, "it counts positions itself, so only SparseCache can run it")
    if "logits_to_keep" not in inspect.signature(type(model).forward).parameters:
        raise refusal(spec.model_type, "it cannot leave logits out, so only SparseCache can run it")


def follows_positions(model: Any, spec: ModelSpec) -> bool:
    """Returns whether `position_ids` alone place a model's tokens, and from 0, as packed batches and graphs need."""
    far = min(getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", 0) or 64, 1 << 20) // 2
    trials: list[dict[str, Any]] = [{}, {"past": far}, {"position_ids": None}]
    given, *others = (
        [call.q.float() for call in run_trial(model, spec, 1, **how)[0][:COMPARED_LAYERS]] for how in trials
    )
    return not any((x - y).norm() > TOLERANCE * x.norm() for other in others for x, y in zip(given, other, strict=True))
