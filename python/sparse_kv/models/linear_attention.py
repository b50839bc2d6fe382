"""Which kernels a model's linear-attention layers use.

transformers takes flash-linear-attention's whenever that is installed, though they run only on a GPU. Without them it
takes its own reference code, which on a GPU reads a prompt several times slower.
"""

import functools
import importlib.util
import inspect
import logging
from collections.abc import Iterable
from typing import Any

import torch

from sparse_kv.models.patch import Pass, global_used, rebound, subclass

logger = logging.getLogger("sparse_kv")

RULES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")


def has_kernels() -> bool:
    return importlib.util.find_spec("fla") is not None


class ReferenceKernels(Pass):
    """Keeps linear attention on a CPU to transformers' reference code."""

    def applies(self) -> bool:
        return self.model.device.type == "cpu" and has_kernels()

    def apply(self) -> None:
        for module in self.model.modules():
            if kind := _with_reference_rules(module.__class__):
                self._set_class(module, kind)


def warn_of_missing_kernels(device: torch.device, modules: Iterable[Any]) -> None:
    """Warns if modules on a GPU have linear attention, and only the reference code for it."""
    if device.type == "cuda" and not has_kernels() and any(_rules(x.__class__) for x in modules):
        logger.warning("This model's linear attention is slow without its kernels; install sparse-kv[linear].")


def _rules(kind: type) -> dict[str, Any]:
    return {name: rule for name in RULES if (rule := global_used(kind, name))}


@functools.cache
def _with_reference_rules(original: Any) -> type | None:
    """Returns a subclass of a linear-attention module whose code calls the reference rules on a CPU."""
    by_device = {name: functools.partial(_by_device, rule) for name, rule in _rules(original).items()}
    return subclass(original, rebound(original.forward, by_device)) if by_device else None


def _by_device(rule: Any, query: Any, *args: Any, **kwargs: Any) -> Any:
    return (inspect.unwrap(rule) if query.is_cpu else rule)(query, *args, **kwargs)
