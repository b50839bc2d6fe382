"""Deciding whether a worker has the model's MTP head, together with the memory plan that allows for it."""

import dataclasses
import gc
import logging
from collections.abc import Callable
from typing import Any

import torch

from sparse_kv.engine.memory_plan import MemoryPlan
from sparse_kv.engine.model import Model
from sparse_kv.models.build import build_head
from sparse_kv.models.probe import ModelProfile

logger = logging.getLogger("sparse_kv")

Head = tuple[Any, ModelProfile]


def with_layer(found: ModelProfile) -> ModelProfile:
    """Adds the head's layer to a model's KV cache."""
    shape = dataclasses.replace(found.spec.shape, layers=found.spec.shape.layers + 1)
    return found._replace(spec=dataclasses.replace(found.spec, shape=shape))


def choose_head(
    model: Model, weights: Any, short: int, plan_for: Callable[[bool], MemoryPlan]
) -> tuple[Head | None, MemoryPlan]:
    """Loads the head if the options want it. `plan_for` divides the memory that is then free, with a head or without.

    Under `auto`, a head is left out if it is faulty, or if the full context and drafts do not fit beside it.
    """
    own, cause = model.options, None
    try:
        if model.uses_mtp():
            how = {"eager": own.enforce_eager, "dummy": own.load_format == "dummy"}
            head, plan = build_head(model.name, model.config, weights, own.quantize, short, **how), plan_for(True)
            fits = plan.draft_tokens and min(plan.max_model_len, plan.host_tokens) >= model.max_model_len
            if fits or own.draft == "mtp":
                return head, plan
            del head
            cause = "memory is short, so it needs a lower --context, or --draft mtp"
    except (ValueError, OSError, MemoryError, torch.OutOfMemoryError) as error:
        if own.draft == "mtp":
            raise
        cause = str(error)
    if cause is not None:
        logger.info("The model's MTP head is left out: %s", cause)
        gc.collect()
        torch.cuda.empty_cache()
    return None, plan_for(False)
