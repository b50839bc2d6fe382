"""Linear layers that take the same input, computed as one product."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from sparse_kv.core.memory import trim_heap
from sparse_kv.ops import small
from sparse_kv.ops.packed import PackedWeight

# Past this many tokens a product fills the device by itself, and the parts' outputs are better kept contiguous.
MAX_TOKENS = 256


def can_join(layers: Sequence[Any]) -> bool:
    """Returns whether layers are plain ones of one kind, on a GPU or quantized. Other products gain nothing."""
    if not all(type(layer) is torch.nn.Linear and "forward" not in vars(layer) for layer in layers):
        return False
    weights = [layer.weight for layer in layers]
    kinds = {(type(x), getattr(x, "format", None), x.shape[1], x.dtype, x.device) for x in weights}
    if len(kinds) > 1 or len({layer.bias is None for layer in layers}) > 1:
        return False
    if isinstance(first := weights[0], PackedWeight):
        return first.stored.dtype == torch.uint8 and all(x.order is None for x in weights)
    return type(first) is torch.nn.Parameter and first.is_cuda


class JoinedLinear:
    """Lays some layers' weights side by side, which stay their parameters. The first to be called computes for all."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._parameters = [layer._parameters for layer in layers]  # the layers themselves would make a cycle
        self._sizes = [layer.out_features for layer in layers]
        self._joined: list[Any] = [self._join(name) for name in ("weight", "bias")]
        self._addresses = self._where()
        self._latest: tuple[torch.Tensor | None, dict[int, torch.Tensor]] = (None, {})  # the outputs not yet asked for

    def _join(self, name: str) -> torch.Tensor | None:
        parts = [each[name] for each in self._parameters]
        if parts[0] is None:
            return None
        field = "stored" if isinstance(parts[0], PackedWeight) else "data"
        if parts[0].is_cuda:
            torch.cuda.empty_cache()  # the freed parts of earlier layers would be cut up, and never given back
        else:
            trim_heap()
        whole = torch.cat([getattr(part, field) for part in parts])
        for part, view in zip(parts, whole.split(self._sizes), strict=True):
            setattr(part, field, view)
        return parts[0].like(whole) if field == "stored" else whole

    def _where(self) -> list[int]:
        tensors = (x for each in self._parameters for x in each.values() if x is not None)
        return [getattr(x, "stored", x).data_ptr() for x in tensors]

    def forward(self, index: int, input: torch.Tensor) -> torch.Tensor:
        """Returns the output of the layer at this index."""
        seen, outputs = self._latest
        if seen is not input or index not in outputs:
            if self._joined and self._where() != self._addresses:  # the user has replaced or moved one
                self._joined = []
            # A sibling that comes unannounced has an input of its own, or the first was not called.
            if index or not self._joined or torch.is_grad_enabled() or input.numel() > MAX_TOKENS * input.shape[-1]:
                return functional.linear(input, self._parameters[index]["weight"], self._parameters[index]["bias"])
            weight, bias = self._joined
            if bias is not None or (whole := small.linear(input, weight)) is None:
                whole = functional.linear(input, weight, bias)
            outputs = dict(enumerate(whole.split_with_sizes(self._sizes, -1)))
        out = outputs.pop(index)
        self._latest = (input if outputs else None, outputs)
        return out
