"""What transformers never shows a cache, and only the call stack can: the model, and generate's prompt."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel


def calling_model() -> Any:
    """The nearest model whose forward pass is running, or None. `save` without `model=` depends on it."""
    return next((variables["self"] for variables in _frames_of("forward")), None)


def calling_prompt() -> torch.Tensor | None:
    """The whole prompt of the `generate` that is running, of which the model gets only the part past the cache."""
    prompt = next(
        (variables.get("input_ids") for variables in _frames_of("generate") if "input_ids" in variables), None
    )
    return prompt if isinstance(prompt, torch.Tensor) and prompt.dim() == 2 else None


def _frames_of(method: str) -> Iterator[dict[str, Any]]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == method and isinstance(frame.f_locals.get("self"), PreTrainedModel):
            yield frame.f_locals
        frame = frame.f_back
