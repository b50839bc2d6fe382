"""Decode steps as CUDA graphs, with the CPU's share of attention in them."""

import contextlib
import dataclasses
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from sparse_kv.attention.batch import ForwardBatch
from sparse_kv.core.native import cpu
from sparse_kv.models.recurrent import StateBuffers
from sparse_kv.models.runner import ModelRunner, StepResult

logger = logging.getLogger("sparse_kv")

# Up to this many tokens, experts' weights are gathered for each token, which needs no word from the host.
MAX_GATHERED_EXPERTS_BATCH = 16


class _Graph:
    """One batch size's graph, and the buffers whose addresses it holds."""

    def __init__(self, runner: ModelRunner, size: int, device: torch.device) -> None:
        self.token_ids, self.positions = torch.zeros(2, size, dtype=torch.int64, device=device)
        self.next_positions: list[int] = []  # what `positions` holds
        self.slots, self.bound = cpu.SequenceSlots(size), list[cpu.Sequence]()
        self.buffers = StateBuffers(runner.spec)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.logits = torch.empty(0)
        self.warm = False


class GraphRunner:
    """Replays batches of one-token decodes. One graph serves any sequences of its batch size, at any length."""

    def __init__(self, runner: ModelRunner, device: torch.device) -> None:
        self._runner, self.device = runner, device
        self._graphs: dict[int, _Graph] = {}
        self._refused: set[int] = set()  # sizes at which the model cannot be captured
        self._memory = torch.cuda.graph_pool_handle()

    def replays(self, size: int) -> bool:
        """Whether a step of this size will run no Python in the model."""
        return size in self._graphs and self._graphs[size].graph is not None

    @torch.inference_mode()
    def run(self, batch: ForwardBatch, token_ids: torch.Tensor) -> StepResult:
        """Runs one step on [sequences] token ids. The next step overwrites its logits.

        A size's first step is eager, since libraries set themselves up on first use, which a capture forbids.
        """
        runner, size = self._runner, len(batch.entries)
        if size not in self._graphs:
            self._graphs[size] = _Graph(runner, size, self.device)
        own = self._graphs[size]
        if not own.warm or size in self._refused:
            with _gathered_experts(runner.model, size):
                result = runner.run(batch, token_ids.to(self.device))
            own.warm = True
            return result
        planned = dataclasses.replace(batch, slots=own.slots)
        self._bind_slots(own, planned)
        runner.backend.plan(planned)
        own.buffers.load([sequence.recurrent for sequence in planned.decodes])
        own.token_ids.copy_(token_ids, non_blocking=True)
        positions, held, own.next_positions = batch.positions(), own.next_positions, []
        if positions != held:
            own.positions.copy_(torch.tensor(positions, device="cpu"))
        if (graph := own.graph or self._capture(own, planned)) is None:
            return self.run(batch, token_ids)
        graph.replay()
        own.next_positions = [position + 1 for position in positions]
        return StepResult(batch, own.logits, own.buffers.read(size), {})

    def _bind_slots(self, own: _Graph, batch: ForwardBatch) -> None:
        natives = [sequence.native for sequence in batch.decodes]
        if natives != own.bound:
            self._runner.backend.synchronize()
            own.bound = []
            own.slots.bind(natives)
            own.bound = natives

    def _capture(self, own: _Graph, batch: ForwardBatch) -> torch.cuda.CUDAGraph | None:
        graph, size = torch.cuda.CUDAGraph(), len(batch.entries)
        try:
            with (
                torch.cuda.device(self.device),
                _gathered_experts(self._runner.model, size),
                torch.cuda.graph(graph, self._memory, capture_error_mode="thread_local"),
                _refusing_waits(),
            ):
                own.logits, _ = self._runner.forward(batch, own.token_ids, own.positions, own.buffers)
                own.positions += 1
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            logger.warning("Decode steps of %d sequences run without a CUDA graph, and so slower: %s", size, error)
            self._refused.add(size)
            return None
        own.graph = graph
        return graph


@contextlib.contextmanager
def _refusing_waits() -> Iterator[None]:
    """Has torch raise before it waits for the GPU. The wait itself would spoil the capture and its stream."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextlib.contextmanager
def _gathered_experts(model: Any, size: int) -> Iterator[None]:
    """Switches a mixture of experts to transformers' implementation that a graph can hold."""
    before = model.get_experts_implementation() if hasattr(model, "get_experts_implementation") else {}
    wanted = {part: "batched_mm" if kind in ("grouped_mm", "auto") else kind for part, kind in before.items()}
    if size > MAX_GATHERED_EXPERTS_BATCH or wanted == before:
        yield
        return
    model.set_experts_implementation(wanted)
    try:
        yield
    finally:
        model.set_experts_implementation(before)
