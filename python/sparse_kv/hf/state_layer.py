"""The cache layer of a convolution or of linear attention: transformers' own, with a state that can be swapped."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers.cache_utils import LinearAttentionLayer

Tensors = dict[str, torch.Tensor]


class StateLayer(LinearAttentionLayer):
    def __init__(self, number_of_states: int) -> None:
        # Each is called once: when the model next comes to this layer ("reach"), or has written either state.
        self.calls: dict[str, Callable[[], None]] = {}
        with torch.inference_mode(False):
            super().__init__(number_of_states)

    @property
    def conv_states(self) -> dict[int, Any]:
        """Every call of a layer reads this. A decode step may then write in place, and tell the cache nothing."""
        self._call("reach")
        return self._conv_states

    @conv_states.setter
    def conv_states(self, states: dict[int, Any]) -> None:
        self._conv_states = states

    def update_conv_state(self, *args: Any, **kwargs: Any) -> Any:
        result = super().update_conv_state(*args, **kwargs)
        self._call("conv")
        return result

    def update_recurrent_state(self, *args: Any, **kwargs: Any) -> Any:
        result = super().update_recurrent_state(*args, **kwargs)
        self._call("recurrent")
        return result

    def _call(self, event: str) -> None:
        if event in self.calls:
            self.calls.pop(event)()

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        with torch.inference_mode(False):  # the next call may not be in it
            super().lazy_initialization(*args, **kwargs)

    def tensors(self) -> Tensors:
        """The state, batch first. Unless the past is being recorded, these are the tensors that the model uses."""
        found = {}
        for i in (i for i, known in self.has_previous_state.items() if known):
            conv, size = self._conv_states[i], self.conv_kernel_size[i]
            if conv is not None:
                extra = conv.shape[-1] - size
                found[f"conv.{i}"] = torch.nn.functional.pad(conv, (-extra, 0)) if extra else conv
            if self.recurrent_states[i] is not None:
                found[f"recurrent.{i}"] = self.recurrent_states[i]
        return found

    def restore(self, tensors: Mapping[str, torch.Tensor], device: torch.device | None = None) -> None:
        """In place where it can be, since a CUDA graph may hold the addresses."""
        own, device = self.tensors(), device or self.device
        same = {name: (x.shape, x.dtype) for name, x in own.items()} == {
            name: (x.shape, x.dtype) for name, x in tensors.items()
        }
        if self.record_past or not same or not own or device != self.device:
            recording = [self.recurrent_states_to_keep] if hasattr(self, "recurrent_states_to_keep") else []
            was_recording = self.record_past
            StateLayer.__init__(self, self.number_of_states)
            for name, x in tensors.items():
                kind, index = name.split(".")
                self.lazy_initialization(**{f"{kind}_states": torch.empty_like(x, device=device)}, state_idx=int(index))
                self.has_previous_state[int(index)] = True
            if was_recording:
                self.activate_past_recording(*recording)
        with torch.inference_mode():
            for name, x in self.tensors().items():
                x.copy_(tensors[name])

    def can_crop(self, count: int) -> bool:
        """Whether transformers' record of the past, kept for assisted decoding, can undo this many of its tokens."""
        recurrent = any(self.is_recurrent_states_initialized.values())
        return bool(self.record_past) and (not recurrent or count <= getattr(self, "recurrent_states_to_keep", 0))
