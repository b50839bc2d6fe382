"""Which kernels a model's linear-attention layers use.

transformers takes flash-linear-attention's whenever that is installed, though they run only on a GPU. Without them it
takes its own reference code, which on a GPU reads a prompt several times slower.
"""

import functools
import importlib.util
import inspect
import logging
from typing import Any

from sparse_kv.models.fusion import rebound, subclass

logger = logging.getLogger("sparse_kv")

RULES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")


def has_kernels() -> bool:
    return importlib.util.find_spec("fla") is not None


def choose_kernels(model: Any) -> None:
    """Keeps a model on a CPU to the reference code, and warns if one on a GPU has nothing better."""
    modules = [module for module in model.modules() if _with_reference_rules(module.__class__)]
    if not modules:
        return
    installed = has_kernels()
    if model.device.type == "cuda" and not installed:
        logger.warning("This model's linear attention is slow without its kernels; install sparse-kv[linear].")
    for module in modules if installed and model.device.type == "cpu" else ():
        module.__class__ = _with_reference_rules(module.__class__)


@functools.cache
def _with_reference_rules(original: Any) -> type | None:
    """The class of a module, with the same code, in which the rules' names mean the reference code on a CPU."""
    inner = inspect.unwrap(original.forward)
    if hasattr(original, "_sparse_kv_fused") or not inspect.isfunction(inner):
        return None
    rules = {name: inner.__globals__[name] for name in RULES if name in inner.__code__.co_names}
    by_device = {name: functools.partial(_by_device, rule) for name, rule in rules.items()}
    return subclass(original, rebound(original.forward, by_device)) if rules else None


def _by_device(rule: Any, query: Any, *args: Any, **kwargs: Any) -> Any:
    return (inspect.unwrap(rule) if query.is_cpu else rule)(query, *args, **kwargs)
