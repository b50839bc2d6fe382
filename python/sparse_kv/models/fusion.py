"""Fusing a model's small operations, without a copy of its code, and with nothing to compile.

Sibling projections become one product, and norms and rotary embeddings one kernel each. Names only nominate a part: it
is replaced if ours gives the same numbers on a trial input. Any call that ours does not take goes to the original.
"""

import functools
import inspect
import logging
import types
from collections.abc import Callable
from typing import Any

import torch

from sparse_kv.models.joined import JoinedLinear
from sparse_kv.ops import glue

logger = logging.getLogger("sparse_kv")

SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
ROTARY = "apply_rotary_pos_emb"


@torch.no_grad()
def fuse(model: Any, trial: Callable[[], Any]) -> None:
    """Fuses what it can of a model, in place. `trial` runs a few tokens through it; if that fails, all is undone."""
    classes: dict[Any, Any] = {module: type(module) for module in model.modules()}
    joins: list[JoinedLinear] = []
    try:
        for module, original in classes.items():
            if "forward" not in vars(module):  # another library may have taken it over
                module.__class__ = _fused_norm(module) or _with_fused_rotary(original) or original
            joins += filter(None, (JoinedLinear.of([getattr(module, x, None) for x in names]) for names in SIBLINGS))
        trial()
    except Exception as error:
        logger.warning("This model's steps cannot be fused, and so are slower: %s", error)
        for module, original in classes.items():
            module.__class__ = original
        for join in joins:
            join.part()


def subclass(original: type, forward: Callable[..., Any]) -> type:
    """A class for chosen instances, under the same name. A `forward` on the instance would make a cycle."""
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original.__name__, (original,), {"forward": forward, "_sparse_kv_fused": True, **names})


def _agrees(ours: Any, original: Callable[..., Any], *inputs: torch.Tensor) -> bool:
    """Whether a function gives our result, but for rounding."""
    try:
        torch.testing.assert_close(ours, original(*inputs), rtol=0.02, atol=0.002)
    except Exception:  # it may not take such inputs at all
        return False
    return True


def _noise(*size: int) -> torch.Tensor:
    return torch.randn(size, generator=torch.Generator().manual_seed(len(size)), dtype=torch.float32, device="cpu")


def _fused_norm(module: Any) -> type | None:
    kind, weight = module.__class__, module._parameters.get("weight")
    field = next((name for name in ("variance_epsilon", "eps") if isinstance(getattr(module, name, None), float)), None)
    named = kind.__name__.endswith(("RMSNorm", "RMSNormGated"))
    if not named or hasattr(kind, "_sparse_kv_fused") or field is None or weight is None:
        return None
    sizes = torch.tensor([[1], [getattr(module, field) ** 0.5]], device="cpu")
    x = ((_noise(2, weight.numel()) + 1) * sizes).to(weight)
    if kind.__name__.endswith("Gated"):
        gate = x[:1].flip(1).expand(x.shape)
        ours = _gated_norm(x, gate, weight, getattr(module, field))
        return _gated_norm_class(kind, field) if _agrees(ours, module.forward, x, gate) else None
    agreeing = (n for n in (0, 1) if _agrees(glue.rms_norm(x, weight, n, getattr(module, field)), module.forward, x))
    return None if (offset := next(agreeing, None)) is None else _norm_class(kind, offset, field)


@functools.cache
def _norm_class(original: Any, offset: int, field: str) -> type:
    def forward(self: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        plain = len(args) == 1 and not kwargs
        out = glue.rms_norm(args[0], self._parameters["weight"], offset, getattr(self, field)) if plain else None
        return original.forward(self, *args, **kwargs) if out is None else out

    return subclass(original, forward)


def _gated_norm(x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor | None:
    out = glue.rms_norm(x, weight, 0, epsilon)
    return None if out is None else out.mul_(torch.nn.functional.silu(gate))


@functools.cache
def _gated_norm_class(original: Any, field: str) -> type:
    def forward(self: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        plain = len(args) == 2 and args[1] is not None and not kwargs
        out = _gated_norm(args[0], args[1], self._parameters["weight"], getattr(self, field)) if plain else None
        return original.forward(self, *args, **kwargs) if out is None else out

    return subclass(original, forward)


@functools.cache
def _with_fused_rotary(original: Any) -> type | None:
    """The class of an attention module, with the same code, in which the name of the rotary embedding means ours."""
    inner = inspect.unwrap(original.forward)
    if hasattr(original, "_sparse_kv_fused") or not inspect.isfunction(inner) or ROTARY not in inner.__code__.co_names:
        return None
    theirs, (q, k), (cos, sin) = inner.__globals__.get(ROTARY), _noise(2, 2, 3, 5, 16), _noise(2, 2, 5, 16)
    trials = ((q, k, cos[..., :channels], sin[..., :channels]) for channels in (16, 8))
    whole, partial = (theirs and _agrees(glue.rotary(*inputs), theirs, *inputs) for inputs in trials)

    def rotary(*args: Any, **kwargs: Any) -> Any:
        plain = len(args) == 4 and not kwargs and (partial or args[0].shape[-1] == args[2].shape[-1])
        return (glue.rotary(*args) if plain else None) or theirs(*args, **kwargs)  # type: ignore[misc]

    return subclass(original, rebound(original.forward, {ROTARY: rotary})) if whole else None


def rebound(function: Any, names: dict[str, Any]) -> Any:
    """Copies a function, with other values for some global names. A decorator's wrapper is copied around the copy."""
    scope, closure = function.__globals__, function.__closure__
    if (wrapped := getattr(function, "__wrapped__", None)) is None:
        scope = scope | names
    else:
        inner = types.CellType(rebound(wrapped, names))
        closure = tuple(inner if cell == types.CellType(wrapped) else cell for cell in closure or ())
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)
