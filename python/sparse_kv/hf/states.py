"""The state of a hybrid model's layers that are not attention, and the snapshots by which it rewinds.

Such a state cannot be cut short as keys can. So a copy goes to host memory wherever a call of several tokens begins
or ends, and one stays on the device for the length of each call, in case the call fails.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from sparse_kv.gpu import streams
from sparse_kv.hf.state_layer import StateLayer, Tensors

MOST_SNAPSHOTS = 16
# Snapshots go in this order, oldest first, when there are too many.
BETWEEN_CHUNKS, BETWEEN_TURNS, RETURNED_TO = range(3)


class Snapshot(NamedTuple):
    tensors: Tensors  # never written, so that copies of a cache share them
    worth: int
    rows: tuple[int, ...] | None = None  # of the tensors, where the batch has been reordered since

    def read(self) -> Tensors:
        return self.tensors if self.rows is None else {name: x[list(self.rows)] for name, x in self.tensors.items()}


class States:
    """Empty for a model that has only attention."""

    def __init__(self, kinds: Mapping[int, str], number_of_states: int) -> None:
        self.layers = {index: StateLayer(number_of_states) for index in kinds}
        self.moved = False  # a call that has not finished has come to the first layer
        self._kinds, self._number_of_states = kinds, number_of_states
        self._snapshots: dict[int, Snapshot] = {}  # by length
        self._backup: Tensors = {}
        self._backup_at: int | None = None
        self._last_call = 0  # its tokens
        self._recorded = 0  # tokens that transformers' own record of the past covers
        self._unconfirmed: dict[str, tuple[torch.Tensor, int]] = {}  # the last layer's state, and its versions
        self._writes_show = False  # fused GPU kernels may write without raising a tensor's version
        self.watch(0)

    def tensors(self) -> Tensors:
        """A copy of the state, on the CPU, batch first. No call may be unfinished."""
        return {name: _copy(x, "cpu") for name, x in self._live().items()}

    def restore(self, tensors: Mapping[str, torch.Tensor], length: int, device: torch.device) -> None:
        """Starts afresh from what `tensors` gave at this length."""
        if {int(name.split(".")[0]) for name in tensors} != (set(self.layers) if length else set()):
            raise ValueError("the saved state does not match this model's layers that are not attention")
        self._put(tensors, device)
        self._snapshots = {length: Snapshot(dict(tensors), RETURNED_TO)} if tensors else {}
        self._backup_at = None
        self.watch(length)

    def begin(self, length: int, tokens: int) -> None:
        """Before a call of `tokens`."""
        live = self._live()
        if not self.layers or any(streams.capturing(x.device) for x in list(live.values())[:1]):
            return
        if live and length not in self._snapshots and max(tokens, self._last_call) > 1:
            worth = BETWEEN_CHUNKS if tokens == self._last_call else BETWEEN_TURNS
            if len(self._snapshots) >= MOST_SNAPSHOTS:
                del self._snapshots[min(self._snapshots, key=lambda at: (self._snapshots[at].worth, at))]
            self._snapshots[length] = Snapshot(self.tensors(), worth)
        self._back_up(length)

    def after_last(self, attention_layer: int, tokens: int, finish: Callable[[], None]) -> None:
        """Calls `finish` when the model, now at its last attention layer, is through with all our layers."""
        last = max(self.layers, default=-1)
        if last < attention_layer:
            finish()
        elif tokens == 1:  # it writes in place, so its read is the last that we hear
            self.layers[last].calls["reach"] = lambda: self._finish_early(last, finish)
        else:
            self.layers[last].calls["conv" if self._kinds[last] == "conv" else "recurrent"] = finish

    def _finish_early(self, last: int, finish: Callable[[], None]) -> None:
        state = self.layers[last].tensors()
        self._unconfirmed = {name: (x, x._version) for name, x in state.items() if not x.is_inference()}
        finish()

    def left_unwritten(self) -> bool:
        """Whether a step that was counted early then stopped before its last layer wrote. It says so once."""
        before, self._unconfirmed = self._unconfirmed, {}
        if not before:
            return False
        state = self.layers[max(self.layers)].tensors()
        stale = [x for name, (x, version) in before.items() if state.get(name) is x and x._version == version]
        self._writes_show |= not stale
        return any(x.is_cpu or self._writes_show for x in stale)

    def finish(self, length: int, tokens: int) -> None:
        """After a call of `tokens`, which reached `length`."""
        self._last_call, self._recorded = tokens, self._recorded + tokens if self.recording else 0
        self.watch(length)

    def watch(self, length: int) -> None:
        """Layers before the first attention run before anything can refuse the call, even one with no `begin`."""
        self._rest()
        if 0 not in self.layers:
            return
        reference = weakref.ref(self)  # so that a dropped cache is freed at once

        def on_reach() -> None:
            if (states := reference()) is not None:
                states._back_up(length)
                states.moved = True

        self.layers[0].calls["reach"] = on_reach

    @property
    def recording(self) -> bool:
        return any(layer.record_past for layer in self.layers.values())

    def addresses(self) -> list[int]:
        return [x.data_ptr() for x in self._live().values()]

    def places(self, length: int) -> list[int]:
        """The lengths that a rewind from `length` can reach."""
        return sorted(at for at in {0, length, self._backup_at, *self._snapshots} if at is not None and at <= length)

    def check(self, length: int, target: int) -> None:
        if self.layers and target not in self.places(length):
            raise ValueError(
                f"length is {target}, and this model's recurrent layers can rewind only to where a call of several "
                f"tokens began or ended: {', '.join(map(str, self.places(length)))}"
            )

    def rewind(self, length: int, target: int, unfinished: bool) -> None:
        """To one of `places`."""
        if not self.layers or (target == length and not unfinished):
            return
        if target in self._snapshots and target < length:
            self._snapshots[target] = self._snapshots[target]._replace(worth=RETURNED_TO)
        if not target:
            self._put({})
        elif target == self._backup_at:
            self._put(self._backup)
        elif target < length:
            self._put(self._snapshots[target].read())
        self._forget_after(target)
        if target < length:
            self._last_call = 0

    def crop(self, length: int, count: int) -> bool:
        """Undoes recorded tokens as transformers does, and says whether it could."""
        layers = self.layers.values()
        if not self.recording or not length or count > self._recorded or not all(x.can_crop(count) for x in layers):
            return False
        self._rest()
        for layer in layers:
            layer.crop(-count)
        self._recorded, self._backup_at = 0, None
        self._forget_after(length - count)
        return True

    def select(self, rows: Sequence[int], length: int) -> "States":
        """A copy with these rows."""
        other = States(self._kinds, self._number_of_states)
        for index, layer in self.layers.items():
            other.layers[index].restore({name: x[list(rows)] for name, x in layer.tensors().items()}, layer.device)
        for at, snapshot in self._snapshots.items():
            chosen = rows if snapshot.rows is None else (snapshot.rows[b] for b in rows)
            other._snapshots[at] = snapshot._replace(rows=tuple(chosen))
        other._last_call = self._last_call
        other.watch(length)
        return other

    def bytes(self, device_type: str) -> int:
        groups = [self._live(), self._backup, *(snapshot.tensors for snapshot in self._snapshots.values())]
        return sum(x.nbytes for group in groups for x in group.values() if x.device.type == device_type)

    def _live(self) -> Tensors:
        return {f"{index}.{name}": x for index, layer in self.layers.items() for name, x in layer.tensors().items()}

    def _put(self, tensors: Mapping[str, torch.Tensor], device: torch.device | None = None) -> None:
        self._rest()
        self._recorded, self._unconfirmed = 0, {}
        for index, layer in self.layers.items():
            own = {name.partition(".")[2]: x for name, x in tensors.items() if name.startswith(f"{index}.")}
            layer.restore(own, device)

    def _back_up(self, length: int) -> None:
        if self._backup_at == length:
            return
        live, self._backup_at = self._live(), None
        if live and [x.shape for x in live.values()] == [x.shape for x in self._backup.values()]:
            with torch.inference_mode():
                torch._foreach_copy_(list(self._backup.values()), list(live.values()))
        else:
            self._backup = {name: _copy(x, x.device) for name, x in live.items()}
        self._backup_at = length

    def _forget_after(self, length: int) -> None:
        self._snapshots = {at: snapshot for at, snapshot in self._snapshots.items() if at <= length}
        if not length or (self._backup_at or 0) > length:
            self._backup, self._backup_at = {}, None
        self.watch(length)

    def _rest(self) -> None:
        self.moved = False
        for layer in self.layers.values():
            layer.calls.clear()


def _copy(x: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    return x.detach().to(device, memory_format=torch.contiguous_format, copy=True)
