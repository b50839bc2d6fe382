"""What transformers never shows a cache, and only the call stack can: the model, generate's prompt and its draft."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

# Where Qwen's and GLM's vision models keep those offsets between calls.
OFFSETS = "rope_deltas"


def calling_model() -> Any:
    """The nearest model whose forward pass is running, or None. `save` without `model=` depends on it."""
    return next((variables["self"] for variables in _frames_of("forward")), None)


def position_offsets() -> list[int]:
    """How far the rotary positions of the running multimodal model are from its sequences' lengths, if it knows."""
    found = (getattr(variables["self"], OFFSETS, None) for variables in _frames_of("forward"))
    return next((x.flatten().tolist() for x in found if x is not None), [])


def restore_offsets(model: Any, offsets: list[int]) -> bool:
    """Gives a model the offsets of a cache that it is to continue. Returns whether it can follow them."""
    holders = [x for x in model.modules() if hasattr(x, OFFSETS)]
    for holder in holders:
        setattr(holder, OFFSETS, torch.tensor(offsets, device=model.device)[:, None] if offsets else None)
    return bool(holders) or not offsets


def calling_prompt() -> torch.Tensor | None:
    """The whole prompt of the `generate` that is running, of which the model gets only the part past the cache."""
    prompt = next(
        (variables.get("input_ids") for variables in _frames_of("generate") if "input_ids" in variables), None
    )
    return prompt if isinstance(prompt, torch.Tensor) and prompt.dim() == 2 else None


class Draft(NamedTuple):
    """The tokens that a call of assisted decoding covers, with those in the cache."""

    known: int  # the prompt's and the accepted ones
    drafted: int


def calling_draft() -> Draft | None:
    """The draft that the running call checks, if the nearest `generate` is assisted. An assistant has its own."""
    variables = next(_frames_of("_assisted_decoding", "generate"), {})
    if "candidate_input_ids" not in variables:
        return None
    known = variables["input_ids"].shape[1]
    return Draft(known, variables["candidate_input_ids"].shape[1] - known)


def _frames_of(*methods: str) -> Iterator[dict[str, Any]]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in methods and isinstance(frame.f_locals.get("self"), PreTrainedModel):
            yield frame.f_locals
        frame = frame.f_back
