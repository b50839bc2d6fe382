"""Which of a model's PEFT adapters are in use, and how. It goes by what PEFT's layers declare, and imports nothing."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch


class Entry(NamedTuple):
    """One adapter's weight, module or setting in one layer."""

    name: str  # as in the model's state dict
    role: str | None  # the same with the adapter's place among those in use for its name, or None if it is not in use
    value: Any


def entries(model: torch.nn.Module) -> Iterator[Entry]:
    """Yields the entries of all adapters. A merged one is not in use, since the base weights have it."""
    for path, layer in model.named_modules():
        if not hasattr(type(layer), "adapter_layer_names"):
            continue
        merged = getattr(layer, "merged_adapters", ())
        used = [] if layer.disable_adapters else [name for name in layer.active_adapters if name not in merged]
        for field in (*layer.adapter_layer_names, *layer.other_param_names):
            for name, value in getattr(getattr(layer, field, None), "items", tuple)():
                role = f"{path}.{field}.{used.index(name)}" if name in used else None
                yield Entry(f"{path}.{field}.{name}", role, value)


def settings(model: torch.nn.Module) -> dict[str, Any]:
    """Returns the ranks, scalings and such of the adapters in use, by their roles."""
    return {x.role: x.value for x in entries(model) if x.role and isinstance(x.value, int | float | str) and x.value}
