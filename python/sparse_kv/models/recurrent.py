"""The tensors in which a hybrid model's convolution and linear-attention layers compute.

Sequences own their state. It is copied here for a forward pass, since the model writes in place, and copied out
when the pass has succeeded. So a pass that fails changes no sequence.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from transformers.cache_utils import LinearAttentionLayer

from sparse_kv.cache.sequence import RecurrentState
from sparse_kv.core.memory import HostCopier
from sparse_kv.models.flat_state import FlatState, parts_of
from sparse_kv.models.spec import WINDOW, ModelSpec


class RecurrentLayer(LinearAttentionLayer):
    """transformers' cache layer for a recurrent layer, which reports each read and each update of its state."""

    def __init__(self, number_of_states: int) -> None:
        self.on_read: Callable[[], None] | None = None
        self.updated: set[str] = set()  # the kinds of state that the model has updated through the cache
        self.reset_states(number_of_states)

    def reset_states(self, number_of_states: int) -> None:
        with torch.inference_mode(False):
            super().__init__(number_of_states)

    @property
    def conv_states(self) -> dict[int, Any]:
        """The convolution's states. Every call of the layer reads them, and a decode step may say no more."""
        if self.on_read is not None:
            self.on_read()
        return self._conv_states

    @conv_states.setter
    def conv_states(self, states: dict[int, Any]) -> None:
        self._conv_states = states

    def update_conv_state(self, *args: Any, **kwargs: Any) -> Any:
        result = super().update_conv_state(*args, **kwargs)
        self.updated.add("conv")
        return result

    def update_recurrent_state(self, *args: Any, **kwargs: Any) -> Any:
        result = super().update_recurrent_state(*args, **kwargs)
        self.updated.add("recurrent")
        return result

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        with torch.inference_mode(False):  # the next call may not be in it
            super().lazy_initialization(*args, **kwargs)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Returns the state, batch first. Unless the past is being recorded, these are the model's own tensors."""
        found = {}
        for i in (i for i, known in self.has_previous_state.items() if known):
            conv, size = self._conv_states[i], self.conv_kernel_size[i]
            if conv is not None:
                extra = conv.shape[-1] - size
                found[f"conv.{i}"] = torch.nn.functional.pad(conv, (-extra, 0)) if extra else conv
            if self.recurrent_states[i] is not None:
                found[f"recurrent.{i}"] = self.recurrent_states[i]
        return found

    def allocate(self, like: RecurrentState, rows: int) -> None:
        """Makes tensors for a batch of states like this one, unless it has them: a graph may hold their addresses."""
        wanted = {name: ((rows, *x.shape[1:]), x.dtype, x.device) for name, x in like.items()}
        own = {name: (x.shape, x.dtype, x.device) for name, x in self.tensors().items()}
        if wanted and wanted == own and not self.record_past:
            return
        recording, on_read, self.on_read = self.record_past, self.on_read, None
        to_keep = [self.recurrent_states_to_keep] if hasattr(self, "recurrent_states_to_keep") else []
        self.reset_states(self.number_of_states)
        for name, (shape, dtype, device) in wanted.items():
            kind, index = name.split(".")
            state = torch.empty(shape, dtype=dtype, device=device)
            self.lazy_initialization(**{f"{kind}_states": state}, state_idx=int(index))
            self.has_previous_state[int(index)] = True
        if recording:
            self.activate_past_recording(*to_keep)
        self.on_read = on_read

    def move_to(self, tensors: RecurrentState) -> None:
        """Computes in these tensors from now on."""
        for name, x in tensors.items():
            kind, index = name.split(".")
            (self._conv_states if kind == "conv" else self.recurrent_states)[int(index)] = x

    def begun(self, like: RecurrentState, rows: int) -> dict[str, torch.Tensor]:
        """Returns the state. Before the first token, that is zeros for a batch of states like this one."""
        if not self.tensors():
            self.allocate(like, rows)
            torch._foreach_zero_(list(self.tensors().values()))
        return self.tensors()

    def can_crop(self, count: int) -> bool:
        """Returns whether the past that transformers records for assisted decoding can undo this many tokens."""
        recurrent = any(self.is_recurrent_states_initialized.values())
        return bool(self.record_past) and (not recurrent or count <= getattr(self, "recurrent_states_to_keep", 0))


class WindowState(RecurrentLayer):
    """The latest rows of a sliding layer, end to end, as the state of a convolution of one channel."""

    _width = 0  # of a token's row

    def append(self, rows: torch.Tensor, window: int) -> torch.Tensor:
        """Adds [batch, tokens, width], and returns them after any earlier rows. Those before the first are zeros."""
        self._width = rows.shape[2]
        held = self.update_conv_state(rows.reshape(len(rows), 1, -1), conv_kernel_size=window * self._width)
        return held.view(len(rows), -1, self._width)

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove * self._width)


def _first(state: RecurrentState) -> Any:
    return state.data if isinstance(state, FlatState) else next(iter(state.values()), state)


def _of_layer(state: RecurrentState, index: int) -> dict[str, torch.Tensor]:
    start = f"{index}."
    return {name.removeprefix(start): state[name] for name in state if name.startswith(start)}


def _row(x: torch.Tensor, b: int) -> torch.Tensor:
    return x if x.shape[0] == 1 else x[b : b + 1]


def _fits(own: RecurrentState, like: RecurrentState, rows: int) -> bool:
    """Whether a batch's tensors are those for so many states like this one."""
    return own.keys() == like.keys() and all(
        x.shape == (rows, *like[name].shape[1:]) and x.dtype is like[name].dtype and x.device == like[name].device
        for name, x in own.items()
    )


def _by_dtype(tensors: Sequence[torch.Tensor]) -> Iterable[list[int]]:
    """Groups the places of tensors, since torch takes a list in one kernel only if it has one dtype."""
    groups = defaultdict[torch.dtype, list[int]](list)
    for place, x in enumerate(tensors):
        groups[x.dtype].append(place)
    return groups.values()


def _copied(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns copies of tensors. Multiplying by one makes many in one kernel."""
    copies: dict[int, torch.Tensor] = {}
    with torch.no_grad():
        for places in _by_dtype(tensors):
            copies.update(zip(places, torch._foreach_mul([tensors[i] for i in places], 1), strict=True))
    return [copies[place] for place in range(len(tensors))]


class StateBuffers:
    """The recurrent layers' working tensors for one batch. It is empty for a model that has only attention."""

    def __init__(self, spec: ModelSpec, *, flat: bool = False) -> None:
        """With `flat`, a lone sequence's tensors are a FlatState. Gradients cannot pass through those."""
        self._flattens = flat
        self._flat: FlatState | None = None
        self.layers = {
            index: WindowState(1) if spec.kinds[index] == WINDOW else RecurrentLayer(spec.states_per_layer)
            for index in spec.recurrent_layers
        }
        # The states that the tensors equal, if that is known. One tensor stands for each, and is not kept alive.
        self._holds: list[weakref.ref[torch.Tensor]] | None = []
        self._kept: FlatState | None = None

    @property
    def recording(self) -> bool:
        return any(layer.record_past for layer in self.layers.values())

    def load(self, states: Sequence[RecurrentState]) -> bool:
        """Copies sequences' states in, for a pass that will overwrite them. Returns whether they were here already.

        An empty state beside others is padding, and its row is zeroed.
        """
        holds, self._holds = self._holds, None
        if not self.layers or (holds is not None and [id(x()) for x in holds] == [id(_first(x)) for x in states]):
            return True
        lone, flat = states[0] if len(states) == 1 and holds is not None else None, self._flat
        if flat is not None and isinstance(lone, FlatState) and lone.parts == flat.parts:
            flat.data.copy_(lone.data)
            return False
        like: RecurrentState = next(filter(None, states), {})
        own = self.tensors()
        if self.recording or not like or not _fits(own, like, len(states)):
            for index, layer in self.layers.items():
                layer.allocate(_of_layer(like, index), len(states))
            own = self.tensors()
        if self._flattens and like and len(states) == 1 and not self.recording and not self._is_flat(own):
            own = self._flatten(own)
        if like:
            given = [(b, state) for b, state in enumerate(states) if state]
            with torch.inference_mode():
                targets = [_row(own[name], b) for b, state in given for name in state]
                sources = [x for _, state in given for x in state.values()]
                for places in _by_dtype(targets):
                    torch._foreach_copy_([targets[i] for i in places], [sources[i] for i in places])
                if padding := [_row(x, b) for b, state in enumerate(states) if not state for x in own.values()]:
                    torch._foreach_zero_(padding)
        return False

    def read(self, rows: int) -> list[RecurrentState]:
        """Returns a copy of each sequence's state."""
        if not (own := self.tensors()):
            return [{}] * rows
        states: list[RecurrentState]
        if self._is_flat(own) and self._flat is not None:
            states = [self._flat.clone()]
        else:
            copies = iter(_copied([_row(x, b) for b in range(rows) for x in own.values()]))
            states = [{name: next(copies) for name in own} for _ in range(rows)]
        self._holds = [weakref.ref(_first(state)) for state in states]
        return states

    def room_for(self, count: int) -> list[FlatState]:
        """Returns room for so many copies of the state. All drafts' graphs share it."""
        own = self.tensors()
        if self._kept is None or len(self._kept.data) < count or self._kept.parts != parts_of(own):
            self._kept = FlatState.like(own, count)
        return [FlatState(data, self._kept.parts) for data in self._kept.data[:count]]

    def kept(self, index: int) -> dict[str, torch.Tensor]:
        """Returns a layer's part of that room, by name, with the copies along the first axis."""
        return _of_layer(self._kept or {}, index)

    def read_layer(self, index: int, to_host: HostCopier) -> RecurrentState:
        """Returns a copy of one layer's state, in host memory."""
        return {f"{index}.{name}": to_host(x) for name, x in self.layers[index].tensors().items()}

    def tensors(self) -> dict[str, torch.Tensor]:
        """Returns the batch's state without a copy."""
        return {f"{index}.{name}": x for index, layer in self.layers.items() for name, x in layer.tensors().items()}

    def _is_flat(self, own: RecurrentState) -> bool:
        """Whether the layers still compute in the flat state, which is dropped if not. A model may replace a tensor."""
        if self._flat is not None:
            start, parts = self._flat.data.data_ptr(), self._flat.parts
            if own.keys() != parts.keys() or any(
                x.data_ptr() != start + parts[name].span.start for name, x in own.items()
            ):
                self._flat = None
        return self._flat is not None

    def _flatten(self, like: RecurrentState) -> dict[str, torch.Tensor]:
        self._flat = FlatState.like(like)
        with torch.inference_mode(False):
            for index, layer in self.layers.items():
                layer.move_to(_of_layer(self._flat, index))
        return self.tensors()
