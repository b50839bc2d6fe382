"""Fusing a model's small operations, without a copy of its code, and with nothing to compile.

Sibling projections become one product, and norms and rotary embeddings one kernel each. Names only nominate a part: it
is replaced if ours gives the same numbers on a trial input. Any call that ours does not take goes to the original.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

from sparse_kv.models.joined import JoinedLinear, can_join
from sparse_kv.models.patch import Pass, global_used, rebound, subclass
from sparse_kv.models.probe import probe, run_trial
from sparse_kv.ops import fused

logger = logging.getLogger("sparse_kv")

SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
ROTARY = "apply_rotary_pos_emb"


class Fusion(Pass):
    """Fuses what it can of a model. If the model then fails a trial pass, it runs unfused, with a warning."""

    def applies(self) -> bool:
        return True  # only `apply` can tell, by trying each part

    @torch.no_grad()
    def apply(self) -> None:
        try:
            for module in list(self.model.modules()):
                self._fuse(module)
            run_trial(self.model, self.spec)
        except Exception as error:
            self.undo()
            probe(self.model, self.spec)  # raises if the model fails unfused too
            logger.warning("This model's steps cannot be fused, and so are slower: %s", error)

    def _fuse(self, module: Any) -> None:
        taken_over = "forward" in vars(module)  # by another library
        if not taken_over and (kind := _fused_norm(module) or _with_fused_rotary(module.__class__)):
            self._set_class(module, kind)
        for names in SIBLINGS:
            if can_join(layers := [getattr(module, name, None) for name in names]):
                joined = JoinedLinear(layers)
                for index, layer in enumerate(layers):
                    self._set_forward(layer, functools.partial(joined.forward, index))


def _agrees(ours: Any, original: Callable[..., Any], *inputs: torch.Tensor) -> bool:
    """Returns whether the original function gives our result on these inputs, but for rounding."""
    try:
        torch.testing.assert_close(ours, original(*inputs), rtol=0.02, atol=0.002)
    except Exception:  # it may not take such inputs at all
        return False
    return True


def _noise(*size: int) -> torch.Tensor:
    return torch.randn(size, generator=torch.Generator().manual_seed(len(size)), dtype=torch.float32, device="cpu")


def _fused_norm(module: Any) -> type | None:
    """Returns a subclass of an RMS norm that calls our kernel, if one of its conventions gives the norm's numbers."""
    kind, weight = module.__class__, module._parameters.get("weight")
    field = next((name for name in ("variance_epsilon", "eps") if isinstance(getattr(module, name, None), float)), None)
    named = kind.__name__.endswith(("RMSNorm", "RMSNormGated"))
    if not named or hasattr(kind, "_sparse_kv_fused") or field is None or weight is None:
        return None
    sizes = torch.tensor([[1], [getattr(module, field) ** 0.5]], device="cpu")
    x = ((_noise(2, weight.numel()) + 1) * sizes).to(weight)
    inputs = (x, x[:1].flip(1).expand(x.shape)) if kind.__name__.endswith("Gated") else (x,)
    for offset in (0, 1):
        if _agrees(_norm(module, field, offset, *inputs), module.forward, *inputs):
            return _norm_class(kind, field, offset, len(inputs))
    return None


def _norm(
    module: Any, field: str, offset: int, x: torch.Tensor, gate: torch.Tensor | None = None
) -> torch.Tensor | None:
    out = fused.rms_norm(x, module._parameters["weight"], offset, getattr(module, field))
    return out if out is None or gate is None else out.mul_(torch.nn.functional.silu(gate))


@functools.cache
def _norm_class(original: Any, field: str, offset: int, inputs: int) -> type:
    def forward(self: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        plain = len(args) == inputs and args[-1] is not None and not kwargs
        out = _norm(self, field, offset, *args) if plain else None
        return original.forward(self, *args, **kwargs) if out is None else out

    return subclass(original, forward)


@functools.cache
def _with_fused_rotary(original: Any) -> type | None:
    """Returns a subclass of an attention module whose code calls our rotary embedding, if that agrees with its own."""
    if (theirs := global_used(original, ROTARY)) is None:
        return None
    (q, k), (cos, sin) = _noise(2, 2, 3, 5, 16), _noise(2, 2, 5, 16)
    trials = ((q, k, cos[..., :channels], sin[..., :channels]) for channels in (16, 8))
    whole, partial = (_agrees(fused.rotary(*inputs), theirs, *inputs) for inputs in trials)

    def rotary(*args: Any, **kwargs: Any) -> Any:
        plain = len(args) == 4 and not kwargs and (partial or args[0].shape[-1] == args[2].shape[-1])
        return (fused.rotary(*args) if plain else None) or theirs(*args, **kwargs)

    return subclass(original, rebound(original.forward, {ROTARY: rotary})) if whole else None
