"""Telling whether a call has ended, in a model that has a recurrent layer after its last attention layer.

A prepared model says when its call has returned, and needs none of this.
"""

import weakref

import torch

from sparse_kv.models.recurrent import StateBuffers
from sparse_kv.models.spec import WINDOW, ModelSpec


class LastLayerWatch:
    """Watches the last recurrent layer's tensors, which it may write in place without telling the cache."""

    def __init__(self, spec: ModelSpec, buffers: StateBuffers) -> None:
        last = max(buffers.layers, default=-1)
        self._layer = buffers.layers[last] if last > spec.attention_layers[-1] else None
        self._last_update = "conv" if spec.kinds[last] in ("conv", WINDOW) else "recurrent"
        self._before: dict[str, tuple[torch.Tensor, int]] = {}  # at a decode step: each tensor, and its version
        self._read = False
        self._writes_show = False  # fused GPU kernels may write without raising a tensor's version
        if self._layer is not None:
            reference = weakref.ref(self)
            self._layer.on_read = lambda: setattr(watch, "_read", True) if (watch := reference()) else None

    @property
    def needed(self) -> bool:
        return self._layer is not None

    def arm(self, tokens: int) -> None:
        """Starts watching, when the model's last attention layer has run in a call of so many tokens."""
        if self._layer is not None:
            self._layer.updated.clear()
            tensors = self._layer.tensors() if tokens == 1 else {}
            self._before, self._read = {name: (x, _version(x)) for name, x in tensors.items()}, False

    def has_written(self) -> bool:
        """Returns whether the layer has run since `arm`. If its writes may not show, beginning is enough."""
        if self._layer is None or self._last_update in self._layer.updated:
            return True
        in_place = bool(self._before) and self._read and not self._layer.record_past
        return in_place and not any(x.is_cpu or self._writes_show for x in self._unchanged())

    def learn(self) -> None:
        """Notes, after a call that has ended, whether the writes of a decode step show."""
        self._writes_show |= bool(self._before) and not self._unchanged()

    def _unchanged(self) -> list[torch.Tensor]:
        now = {} if self._layer is None else self._layer.tensors()
        return [x for name, (x, version) in self._before.items() if now.get(name) is x and 0 <= _version(x) == version]


def _version(x: torch.Tensor) -> int:
    return -1 if x.is_inference() else x._version
