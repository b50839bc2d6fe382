"""The pass that lets a model's recurrent layers take sequences that lie end to end."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from sparse_kv.cache.sequence import RecurrentState
from sparse_kv.models import delta_rule
from sparse_kv.models.patch import Pass
from sparse_kv.models.recurrent import StateBuffers
from sparse_kv.models.runner import Fused, StepCache
from sparse_kv.models.spec import WINDOW, refusal

# Of a trial's output, relative to its size. The model's own code rounds to its dtype between all operations.
TOLERANCE = 0.05


class PackedRecurrence(Pass):
    """Lets a model's recurrent layers take packed batches. Any other call of them is passed on as it is."""

    def applies(self) -> bool:
        return bool(self.spec.recurrent_layers)

    def apply(self) -> None:
        layouts: dict[type, RecurrentState] = {}
        for layer in (x for x in self.spec.recurrent_layers if self.spec.kinds[x] != WINDOW):
            mixers = [x for x in self.model.modules() if getattr(x, "layer_idx", None) == layer and _cache_name(x)]
            if not mixers:
                raise refusal(self.spec.model_type, f"the module that keeps layer {layer}'s state cannot be found")
            mixer = mixers[-1]  # the innermost
            nominated = "forward" not in vars(mixer) and delta_rule.resembles(mixer)  # and no other library wraps it
            if nominated and type(mixer) not in layouts:
                layouts[type(mixer)] = self._try_kernels(mixer, layer)
            like = layouts[type(mixer)] if nominated else {}
            fused = functools.partial(delta_rule.run, mixer) if like else None
            self._set_forward(mixer, functools.partial(_packed_forward, mixer.forward, fused, like, layer))

    @torch.no_grad()
    def _try_kernels(self, mixer: Any, layer: int) -> RecurrentState:
        """Returns a state of no sequences, if our delta rule gives a layer's own output and state on noise."""
        noise = torch.randn(1, 3, mixer.out_proj.out_features, generator=torch.Generator().manual_seed(0), device="cpu")
        earlier, token = noise.to(mixer.A_log.device, self.model.dtype).split(2, 1)
        buffers = StateBuffers(self.spec)
        cache = {_cache_name(mixer): StepCache(self.spec, lambda call: call.q, buffers)}
        mixer(earlier, **cache)
        state = {name: x.clone() for name, x in buffers.layers[layer].tensors().items()}
        if (out := delta_rule.run(mixer, token, state, {})) is None:
            return {}
        pairs = [
            (out, mixer(token, **cache)),
            *((state[name], x) for name, x in buffers.layers[layer].tensors().items()),
        ]
        agrees = all((ours.float() - own.float()).norm() <= TOLERANCE * own.float().norm() for ours, own in pairs)
        return {name: x[:0].clone() for name, x in state.items() if agrees}


def _cache_name(module: torch.nn.Module) -> str:
    """Returns the argument by which a module takes a cache, or an empty string."""
    return next(
        (name for name in inspect.signature(module.forward).parameters if "cache" in name or "past" in name), ""
    )


def _packed_forward(
    forward: Callable[..., torch.Tensor],
    fused: Fused | None,
    like: RecurrentState,
    layer: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    name = next((name for name, value in kwargs.items() if isinstance(value, StepCache)), None)
    if name is None:
        return forward(*args, **kwargs)
    hidden, packed = args[0] if args else kwargs.pop("hidden_states"), kwargs[name].target.packed

    def mix(x: torch.Tensor, cache: StepCache) -> torch.Tensor:
        # On a CPU, the model's own matrix products are quicker over a prompt than our recurrence.
        if fused and x.is_cuda and (out := fused(x, cache.buffers.layers[layer].begun(like, len(x)), None)) is not None:
            return out
        return forward(x, *args[1:], **{**kwargs, name: cache})

    return mix(hidden, kwargs[name]) if packed is None else packed.run(layer, hidden, mix, fused)
