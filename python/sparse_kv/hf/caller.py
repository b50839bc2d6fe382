"""What transformers never shows a cache: the model that calls it, `generate`'s prompt, and the draft being verified.

A prepared model tells its cache these things. For any other model, `read_stack` finds them.
"""

import inspect
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

# Where Qwen's and GLM's vision models keep the offsets of their rotary positions between calls.
OFFSETS = "rope_deltas"


class Draft(NamedTuple):
    """The tokens that a call of assisted decoding covers, with those in the cache."""

    known: int  # the prompt's and the accepted ones
    drafted: int


class Caller(NamedTuple):
    """The models, and the `generate`, that a call of the cache comes from."""

    models: tuple[Any, ...] = ()  # whose forward passes are running, the innermost first
    prompt: torch.Tensor | None = None  # all of `generate`'s, of which the model gets only the part past the cache
    draft: Draft | None = None

    def position_offsets(self) -> list[int]:
        """Returns how far a multimodal model's rotary positions are from its sequences' lengths, if it knows."""
        found = (getattr(model, OFFSETS, None) for model in self.models)
        return next((x.flatten().tolist() for x in found if x is not None), [])


def restore_offsets(model: Any, offsets: list[int]) -> bool:
    """Gives a model the offsets of a cache that it is to continue. Returns whether it can follow them."""
    holders = [x for x in model.modules() if hasattr(x, OFFSETS)]
    for holder in holders:
        setattr(holder, OFFSETS, torch.tensor(offsets, device=model.device)[:, None] if offsets else None)
    return bool(holders) or not offsets


def read_stack() -> Caller:
    """Reads the caller from transformers' local variables, up to the nearest `generate`. An assistant has its own."""
    caller, frame = Caller(), inspect.currentframe()
    while frame := frame and frame.f_back:
        method = frame.f_code.co_name
        variables = frame.f_locals if method in ("forward", "_assisted_decoding", "generate") else {}
        if not isinstance(variables.get("self"), PreTrainedModel):
            continue
        if method == "forward":
            caller = caller._replace(models=(*caller.models, variables["self"]))
        elif method == "generate":
            return caller._replace(prompt=variables.get("input_ids"))
        elif "candidate_input_ids" in variables:
            known = variables["input_ids"].shape[1]
            caller = caller._replace(draft=Draft(known, variables["candidate_input_ids"].shape[1] - known))
    return caller
