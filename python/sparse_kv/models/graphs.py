"""Decode steps as CUDA graphs, with the CPU's share of attention in them."""

import contextlib
import dataclasses
import functools
import logging
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from sparse_kv.attention.batch import ForwardBatch
from sparse_kv.core.native import cpu
from sparse_kv.models.flat_state import FlatState
from sparse_kv.models.recurrent import StateBuffers
from sparse_kv.models.runner import ModelRunner, StepResult, replay_obstacle
from sparse_kv.models.spec import ModelSpec
from sparse_kv.ops import small

logger = logging.getLogger("sparse_kv")

# Up to this many tokens, experts' weights are gathered for each token, which needs no word from the host.
MAX_GATHERED_EXPERTS_BATCH = 16


class _Kind(NamedTuple):
    """What batches must have in common to share a graph."""

    sequences: int
    tokens: int  # of all

    @classmethod
    def of(cls, batch: ForwardBatch) -> "_Kind":
        return cls(len(batch.entries), sum(entry.query_len for entry in batch.entries))


class _Graph:
    """One kind of batch's graph, and the buffers whose addresses it holds."""

    def __init__(self, buffers: StateBuffers, kind: _Kind, device: torch.device) -> None:
        self.token_ids, self.positions = torch.zeros(2, kind.tokens, dtype=torch.int64, device=device)
        self.next_positions: list[int] = []  # what `positions` holds
        self.slots, self.bound = cpu.SequenceSlots(kind.sequences), list[cpu.Sequence]()
        self.buffers = buffers
        self.graph: torch.cuda.CUDAGraph | None = None
        self.logits = torch.empty(0)
        self.drafted: Mapping[int, list[FlatState]] = {}
        self.warm = False


class GraphRunner(ModelRunner):
    """Replays batches of one-token decodes, or one sequence's draft, as CUDA graphs.

    One graph serves any sequences of its batch size, at any length. Other batches run eagerly.
    """

    def reset(self) -> None:
        self._graphs: dict[_Kind, _Graph] = {}
        # By the number of sequences.
        self._graph_buffers = defaultdict[int, StateBuffers](functools.partial(StateBuffers, self.spec, flat=True))
        self._refused: set[_Kind] = set()  # for which the model cannot be captured
        self._memory = torch.cuda.graph_pool_handle()
        self.backend.next_weights.update(_output_projections(self.model, self.spec))

    def has_graph(self, batch: ForwardBatch) -> bool:
        if replay_obstacle(self.spec, self.backend, self.device, batch):
            return False
        return (own := self._graphs.get(_Kind.of(batch))) is not None and own.graph is not None

    def run(self, batch: ForwardBatch, token_ids: torch.Tensor, keep: list[int] | None = None) -> StepResult:
        """Runs one step. A graph keeps the logits until the next step."""
        if replay_obstacle(self.spec, self.backend, self.device, batch):
            return super().run(batch, token_ids, keep)
        result = self._replay(batch, token_ids)
        return result if keep is None else result._replace(logits=result.logits[: len(keep)])

    @torch.inference_mode()
    def _replay(self, batch: ForwardBatch, token_ids: torch.Tensor) -> StepResult:
        """Replays a batch's graph. A kind's first step is eager: a capture forbids what libraries do on first use."""
        kind = _Kind.of(batch)
        if kind not in self._graphs:
            self._graphs[kind] = _Graph(self._graph_buffers[kind.sequences], kind, self.device)
        own = self._graphs[kind]
        if not own.warm or kind in self._refused:
            with gathered_experts(self.model, kind.tokens):
                result = self._run_eagerly(batch, token_ids, None, own.buffers)
            own.warm = True
            return result
        planned = dataclasses.replace(batch, slots=own.slots)
        self._bind_slots(own, planned)
        self.backend.plan(planned)
        own.buffers.load([sequence.recurrent for sequence in planned.buffered])
        positions, held, own.next_positions = batch.positions(), own.next_positions, []
        own.token_ids.copy_(token_ids, non_blocking=True)
        if positions != held:
            own.positions.copy_(torch.tensor(positions, device="cpu"), non_blocking=True)
        if (graph := own.graph or self._capture(own, planned, kind)) is None:
            return self._replay(batch, token_ids)
        graph.replay()
        own.next_positions = [position + 1 for position in positions]
        return StepResult(batch, own.logits, own.buffers.read(kind.sequences), {}, own.drafted)

    def _bind_slots(self, own: _Graph, batch: ForwardBatch) -> None:
        natives = [entry.sequence.native for entry in batch.entries]
        if natives != own.bound:
            self.backend.synchronize()
            own.bound = []
            own.slots.bind(natives)
            own.bound = natives

    def _capture(self, own: _Graph, batch: ForwardBatch, kind: _Kind) -> torch.cuda.CUDAGraph | None:
        graph = torch.cuda.CUDAGraph()
        try:
            with (
                torch.cuda.device(self.device),
                gathered_experts(self.model, kind.tokens),
                torch.cuda.graph(graph, self._memory, capture_error_mode="thread_local"),
                _refusing_waits(),
                _Constants(),
                _EarlyKernels(),
            ):
                own.logits, packed = self.forward(batch, own.token_ids, own.positions, own.buffers)
                own.drafted = {} if packed is None else packed.drafted
                own.positions += 1
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            logger.warning("Steps of %d tokens run without a CUDA graph, and so slower: %s", kind.tokens, error)
            self._refused.add(kind)
            return None
        own.graph = graph
        return graph


def _output_projections(model: Any, spec: ModelSpec) -> dict[int, torch.Tensor]:
    """Returns the weights that follow attention, by the cache's layer, where they have their usual name."""
    found = {}
    for module in model.modules():
        weight, layer = getattr(getattr(module, "o_proj", None), "weight", None), getattr(module, "layer_idx", None)
        if isinstance(weight, torch.Tensor) and layer in spec.attention_layers:
            found[spec.attention_layers.index(layer)] = getattr(weight, "stored", weight)
    return found


class _Constants(TorchFunctionMode):
    """Has a kernel write each number that a model would copy to the GPU, as Gemma 3n does. A graph cannot copy it."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.tensor and isinstance(args[0], float) and kwargs.get("device") is not None:
            return torch.full((), args[0], **kwargs)
        if function is torch.Tensor.to and args[0].is_cpu and not args[0].dim():
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
            return torch.full((), args[0].item(), dtype=dtype or args[0].dtype, device=device or args[0].device)
        return function(*args, **kwargs)


class _EarlyKernels(TorchFunctionMode):
    """Gives a graph our kernels for the model's sums and activations. Eager steps get the same bits from torch."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        out = small.elementwise(function, args) if all(x is False for x in kwargs.values()) else None
        return function(*args, **kwargs) if out is None else out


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
def gathered_experts(model: Any, size: int) -> Iterator[None]:
    """Chooses transformers' implementation of experts for a graph of so many tokens.

    Left to choose, it would gather at any size on a GPU where grouping waits for the host, and take gigabytes.
    """
    before = model.get_experts_implementation() if hasattr(model, "get_experts_implementation") else {}
    chosen = "batched_mm" if size <= MAX_GATHERED_EXPERTS_BATCH else "grouped_mm"
    wanted = {part: chosen if kind in ("grouped_mm", "auto") else kind for part, kind in before.items()}
    if wanted == before:
        yield
        return
    model.set_experts_implementation(wanted)
    try:
        yield
    finally:
        model.set_experts_implementation(before)
