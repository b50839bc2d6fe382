"""A decode step shared between a GPU and the CPU, with no wait on the host thread.

The GPU posts the token to mapped host memory and rings the doorbell, and the CPU stores it. With a sketch, the GPU
selects and attends, and the CPU gathers only the rows that are not hot. Otherwise the CPU selects and attends while
the GPU attends the sink and the window. The GPU then waits for the answer, and merges.
Every address that a kernel is given stays fixed, so the step can be captured in a CUDA graph.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from sparse_kv.core import memory, native
from sparse_kv.core.native import cpu, describe
from sparse_kv.core.options import SelectionParams
from sparse_kv.core.store import BlockStore, NativeBatch
from sparse_kv.gpu.scratch import Scratch
from sparse_kv.gpu.sizes import candidates, recent_rows
from sparse_kv.gpu.state import GpuSequenceState, Slot
from sparse_kv.ops.prefill import AttentionParams

# How long either side waits for the other before it gives up and reports an error.
TIMEOUT_SECONDS = 30.0
# The same for a GPU that drives a display. Its watchdog resets it when a kernel has run for 2 to 7 seconds.
WATCHDOG_SECONDS = 1.5
NO_TENSOR = (0, 0, 0, 0, 0)
# Of the L2 cache. The candidates' rows need the rest.
PREFETCHED_SHARE = 0.4


class Step(NamedTuple):
    """One layer's new tokens, one of each sequence or several of one. Tensors are [tokens, heads, head_dim]."""

    layer: int
    past: torch.Tensor | int  # -1: after what each has stored
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    selection: SelectionParams
    params: AttentionParams
    token_index: int = -1
    mass: torch.Tensor | None = None
    next_weights: torch.Tensor | None = None  # that the model reads after attention
    paged: bool = False  # dense attention finds blocks on the GPU


class StepArguments(NamedTuple):
    """A step as the kernels take it: csrc/cuda/decoder.h's StepArguments."""

    workspace: int
    slots: int
    scratch: int
    q: tuple[int, ...]
    k: tuple[int, ...]
    v: tuple[int, ...]
    out: tuple[int, ...]
    sinks: tuple[int, ...]
    past: int | tuple[int, int]  # or the address and size of an integer that is read when the step runs
    selection: SelectionParams
    params: AttentionParams
    timeout: float
    gpu_selects: bool
    next_weights: tuple[int, int]
    paged: bool
    tokens: int  # of each sequence


def _prefetched(weights: torch.Tensor | None) -> tuple[int, int]:
    """The address and size of as much of some weights as is worth holding in the GPU's L2 cache."""
    if weights is None or not weights.is_cuda or weights.data_ptr() % 16:
        return 0, 0
    room = torch.cuda.get_device_properties(weights.device).L2_cache_size
    return weights.data_ptr(), min(weights.nbytes, int(PREFETCHED_SHARE * room))


class Decoder:
    """Runs steps of `size` tokens at a time. It has their doorbell, mapped buffers, workspace and addresses."""

    def __init__(self, store: BlockStore, workers: cpu.Pool, scratch: Scratch, size: int) -> None:
        self._store, self._workers, self._scratch, self._device = store, workers, scratch, scratch.device
        self._cuda, self._size = native.cuda(), size
        self._watched = self._cuda.has_watchdog(self._device.index)
        shape, options, device = store.shape, store.options, scratch.device
        room = candidates(options, options.max_seq_len)

        def mapped(*sizes: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
            count = math.prod(sizes)  # the GPU reads in whole vectors, which may reach past the end
            return memory.pinned([count + 4], dtype).zero_()[:count].view(sizes)

        self._bell = mapped(cpu.BELL_BYTES, dtype=torch.uint8)
        self._step_info = mapped(size, len(cpu.STEP_INFO_FIELDS), dtype=torch.int32)
        self._token = mapped(size, shape.q_heads + 2 * shape.kv_heads, shape.head_dim)
        self._out, self._lse = mapped(size, shape.q_heads, shape.head_dim), mapped(size, shape.q_heads)
        self._candidates = mapped(size, scratch.rankings, max(1, room), dtype=torch.int32)
        self._new_sketch = mapped(size, shape.kv_heads, cpu.sketch_bytes(store.layout), dtype=torch.uint8)
        self._past = mapped(8, dtype=torch.uint8)

        # Per layer and sequence, a Slot, through which graphs find buffers that grow.
        self._slots = torch.zeros(shape.layers, size, self._cuda.SLOT_WORDS, dtype=torch.int64, device=device)
        self._pointed: list[dict[int, Slot]] = [{} for _ in range(size)]
        mailbox = (self._bell, self._step_info, self._token, self._out, self._lse, self._candidates, self._new_sketch)
        recent, addresses = recent_rows(options), [x.data_ptr() for x in mailbox]
        self._native = self._cuda.Decoder(store.layout, options.unit, size, scratch.rankings, recent, room, addresses)
        self._workspace = torch.zeros(self._native.workspace_bytes(), dtype=torch.uint8, device=device)
        self._capture: tuple[int, cpu.TaskGroup] | None = None

    def bytes(self) -> int:
        return self._workspace.nbytes

    def points_at(self, layer: int, states: Sequence[GpuSequenceState]) -> bool:
        slots = [state.slots.get(layer) for state in states]
        return all(slots) and slots == [pointed.get(layer) for pointed in self._pointed]

    def points_at_all(self, states: Sequence[GpuSequenceState]) -> bool:
        return self._pointed == [state.slots for state in states]

    def point(self, layer: int, states: Sequence[GpuSequenceState]) -> None:
        """Tells the kernels where the sequences' buffers for a layer now lie."""
        if self.points_at(layer, states):
            return
        slots = [state.slots[layer] for state in states]
        self._slots[layer].copy_(torch.tensor([self._cuda.slot_words(x) for x in slots]), non_blocking=True)
        for pointed, slot in zip(self._pointed, slots, strict=True):
            pointed[layer] = slot

    @property
    def expired(self) -> bool:
        """Whether one side gave up waiting for the other."""
        return bool(self._native.expired())

    def reset(self) -> None:
        """Makes the doorbell usable again. Nothing may be in flight."""
        self._bell.zero_()
        self._workspace.zero_()
        self._scratch.clear_ready_flags()

    def attended(self, b: int) -> list[list[int]]:
        """Returns the positions that the GPU attended at the latest step, per KV head. Nothing may be in flight."""
        info = dict(zip(cpu.STEP_INFO_FIELDS, self._step_info[b].tolist(), strict=True))
        rankings = self._scratch.chosen(b, info["rescored"]) if info["chosen"] else [[]]
        sink, recent = range(info["sink_end"]), range(info["recent_begin"], info["past"] + 1)
        heads = range(self._store.shape.kv_heads)
        return [[*sink, *rankings[head % len(rankings)], *recent] for head in heads]

    def step(self, batch: NativeBatch, sequences: int, step: Step) -> torch.Tensor:
        """Queues the CPU's tasks and the kernels, and returns the output that they will fill."""
        counts = [min(self._size, len(step.q) - first) for first in range(0, len(step.q), self._size)]
        by_count = {count: self._task(batch, sequences, step, count) for count in set(counts)}
        tasks = [by_count[count] for count in counts]
        stream, out = torch.cuda.current_stream(self._device).cuda_stream, step.q.new_empty(step.q.shape)
        past = self._readable(stream, step.past) if isinstance(step.past, torch.Tensor) else step.past
        arguments = StepArguments(
            workspace=self._workspace.data_ptr(),
            slots=self._slots[step.layer].data_ptr(),
            scratch=self._scratch.description.data_ptr(),
            q=describe(step.q),
            k=describe(step.k),
            v=describe(step.v),
            out=describe(out),
            sinks=NO_TENSOR if step.params.sinks is None else describe(step.params.sinks[None, :, None]),
            past=past if isinstance(past, int) else (past.data_ptr(), past.element_size()),
            selection=step.selection,
            params=step.params,
            timeout=min(TIMEOUT_SECONDS, WATCHDOG_SECONDS) if self._watched else TIMEOUT_SECONDS,
            gpu_selects=self._store.options.scans_every_step and step.mass is None,
            next_weights=_prefetched(step.next_weights),
            paged=step.paged,
            tokens=len(step.q) // sequences,
        )
        # One native call queues the CPU's polling and the kernels, so that Ctrl-C cannot come between them.
        self._native.step(stream, self._arm(stream, tasks), arguments)
        return out

    def _readable(self, stream: int, past: torch.Tensor) -> torch.Tensor:
        """Returns a tensor that this GPU can read, which holds what `past` holds when the step runs."""
        if past.is_cuda:
            return past.to(self._device, non_blocking=True)
        # A graph cannot read pageable memory, so a callback copies it.
        self._cuda.launch_host(stream, cpu.copy_call(past.view(1).view(torch.uint8), self._past[: past.nbytes]))
        return self._past.view(past.dtype)

    def _task(self, batch: NativeBatch, sequences: int, step: Step, count: int) -> cpu.Task:
        """Makes the CPU's part for so many tokens in the mailbox."""
        shape, infos = self._store.shape, self._step_info[:count]
        posted_q, posted_k, posted_v = self._token[:count].split([shape.q_heads, shape.kv_heads, shape.kv_heads], 1)
        new_sketch = self._new_sketch[:count] if self._store.options.scans_all else None
        return self._store.native.decode(
            batch._replace(lengths=infos[:sequences, 0]),
            step.layer,
            posted_q,
            step.selection,
            step.params.scale,
            step.params.softcap,
            step.token_index,
            k=posted_k,
            v=posted_v,
            out=self._out[:count],
            lse=self._lse[:count],
            mass=step.mass,
            gpu=(self._bell, infos, self._candidates[:count], new_sketch, TIMEOUT_SECONDS),
        )

    def _arm(self, stream: int, tasks: list[cpu.Task]) -> int:
        """Returns the callback that has the pool poll the doorbell, or 0 if the graph being captured has one."""
        capture = self._cuda.capture_id(stream)
        armed = self._capture[1] if self._capture and self._capture[0] == capture else None
        group = armed or cpu.TaskGroup()
        for task in tasks:
            group.add(task)
        self._capture = (capture, group) if capture else None
        return 0 if armed else self._workers.host_call(group)
