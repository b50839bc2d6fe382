"""Short steps on a CPU, replayed without the model's Python."""

import itertools
import logging
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as torch_module

from sparse_kv.attention.batch import ForwardBatch
from sparse_kv.models.hook import AttentionCall
from sparse_kv.models.recording import Recording
from sparse_kv.models.recurrent import StateBuffers
from sparse_kv.models.runner import ModelRunner, PackedStates, bind_call, replay_obstacle
from sparse_kv.ops.packed import PackedWeight

logger = logging.getLogger("sparse_kv")

TENSORS = (torch.Tensor, torch.nn.Parameter, PackedWeight)


class _Step(NamedTuple):
    """A recording, and the tensors at its two ends."""

    recording: Recording
    inputs: list[torch.Tensor]
    logits: torch.Tensor


class _Parts:
    """A model's modules, their attributes, weights and hooks as they are now, to notice a change."""

    def __init__(self, model: torch.nn.Module) -> None:
        modules = list(model.modules())
        self.hooks = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
        self.hooks += [each for x in modules for each in (x._forward_hooks, x._forward_pre_hooks)]
        self._members = [each for x in modules for each in (vars(x), x._modules, x._parameters, x._buffers) if each]
        self._held = [x for each in self._members for x in each.values()]  # so that no id is used again
        self._tensors: list[Any] = [x for x in self._held if type(x) in TENSORS]
        self._marks = self._mark()

    def _mark(self) -> list[int]:
        members = itertools.chain.from_iterable(each.values() for each in self._members)
        return [*map(id, members), *(getattr(x, "stored", x).data_ptr() for x in self._tensors)]

    def changed(self) -> bool:
        return self._mark() != self._marks


class ReplayRunner(ModelRunner):
    """Records the first decode step of each size, and replays it for later ones, to the same bits.

    Attention runs live, so one recording serves any sequences at any length.
    """

    def reset(self) -> None:
        self._parts: _Parts | None = _Parts(self.model)  # None once the model has proved unfit for replays
        self._steps: dict[tuple[int, ...], _Step] = {}
        self._recording: Recording | None = None
        self._batch: list[ForwardBatch] = []  # the one that is running

    def forward(
        self,
        batch: ForwardBatch,
        token_ids: torch.Tensor,
        positions: torch.Tensor,
        buffers: StateBuffers,
        keep: torch.Tensor | int = 0,
    ) -> tuple[torch.Tensor, PackedStates | None]:
        if self._parts is None or isinstance(keep, int) or replay_obstacle(self.spec, self.backend, self.device, batch):
            return super().forward(batch, token_ids, positions, buffers, keep)
        if self._parts.changed():
            self.reset()
        if any(self._parts.hooks) or torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cpu"):
            return super().forward(batch, token_ids, positions, buffers, keep)
        self._batch.append(batch)
        try:
            if (step := self._steps.get((len(token_ids), len(keep)))) is None:
                step = self._record(batch, [token_ids.clone(), positions.clone(), keep.clone()], buffers)
            else:
                torch._foreach_copy_(step.inputs, [token_ids, positions, keep])
                step.recording.replay()
        finally:
            self._batch.clear()
        return step.logits.clone(), None

    def _record(self, batch: ForwardBatch, inputs: list[torch.Tensor], buffers: StateBuffers) -> _Step:
        token_ids, positions, keep = inputs
        assert self._parts is not None
        self._recording = recording = Recording()
        try:
            with recording.capture():
                logits, _ = super().forward(batch, token_ids, positions, buffers, keep)
        finally:
            self._recording = None
        step = _Step(recording, inputs, logits)
        if obstacle := recording.obstacle or (self._parts.changed() and "a change to its own modules"):
            logger.debug("This model's steps are not replayed, because of %s.", obstacle)
            self._parts, self._steps = None, {}
        else:
            self._steps[len(token_ids), len(keep)] = step
        return step

    def _attend(self, batch: ForwardBatch, call: AttentionCall) -> torch.Tensor:
        if self._recording is None:
            return super()._attend(batch, call)
        attend, running = bind_call(self.backend, call), self._batch  # and not self, which would make a cycle
        return self._recording.live(lambda out: attend(running[0], out)).unflatten(0, call.q.shape[:2])
