"""A decode step shared between a GPU and the CPU, with no wait on the host thread.

The GPU posts the token and its candidates to mapped host memory and rings the doorbell. The CPU stores the token,
selects and attends, while the GPU attends the rows that it holds. The GPU then waits for the answer, and merges.
Every address that a kernel is given stays fixed, so the step can be captured in a CUDA graph.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from sparse_kv.core import native
from sparse_kv.core.native import cpu
from sparse_kv.core.options import Reach
from sparse_kv.core.store import Batch, Store
from sparse_kv.gpu.resident import Resident, recent_rows, scans_on_gpu
from sparse_kv.gpu.transfer import describe
from sparse_kv.ops.prefill import Scoring

# How long either side waits for the other before it gives up and reports an error.
PATIENCE_SECONDS = 30.0
# Candidates per ranking that the mailbox can hold. The CPU scans its own sketch for a budget that needs more.
MOST_CANDIDATES = 1 << 17
NOTE_WORDS = 8
# While it waits for a ring, the CPU fetches the rows of the step before. bench/gpu_decode.py measures the gain.
WARM_CPU_CACHES = True


class Step(NamedTuple):
    """One token of each sequence in one layer. Tensors are [batch, heads, head_dim]."""

    layer: int
    past: torch.Tensor | int  # -1: after what each has stored
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    reach: Reach
    scoring: Scoring
    token_index: int
    mass: torch.Tensor | None


class Decoder:
    """For batches of one size."""

    def __init__(self, store: Store, workers: cpu.Pool, device: torch.device, size: int) -> None:
        self._store, self._workers, self._device, self._size = store, workers, device, size
        self._cuda = native.cuda()
        shape, options = store.shape, store.options
        self._rankings = 1 if options.block_selection_mode == "SHARED" else shape.kv_heads
        self._scans = scans_on_gpu(store)
        longest = min(options.max_seq_len, 1 << 24)
        wanted = cpu.extent(options.reach(options.dense_layer_num), options.block_size, 1, longest)[2]
        room = min(MOST_CANDIDATES, 2 * wanted + 1024) if self._scans else 0

        def mapped(*sizes: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
            return torch.zeros(sizes, dtype=dtype, device="cpu", pin_memory=True)

        self._bell = mapped(cpu.BELL_BYTES, dtype=torch.uint8)
        self._notes = mapped(size, NOTE_WORDS, dtype=torch.int32)
        self._token = mapped(size, shape.q_heads + 2 * shape.kv_heads, shape.head_dim)
        self._out, self._lse = mapped(size, shape.q_heads, shape.head_dim), mapped(size, shape.q_heads)
        self._candidates = mapped(size, self._rankings, max(1, room), dtype=torch.int32)
        self._new_sketch = mapped(size, shape.kv_heads, cpu.sketch_bytes(store.layout), dtype=torch.uint8)
        self._past = mapped(8, dtype=torch.uint8)

        # Per layer and sequence, csrc/cuda/resident.h's Slot. Graphs find buffers that grow through these.
        self._slots = torch.zeros(shape.layers, size, 4, dtype=torch.int64, device=device)
        self._pointed: dict[int, list[tuple[int, ...]]] = {}
        self._scan_memory = torch.zeros(2, dtype=torch.int64, device=device)  # its address, and the tiles that fit
        self._scan_buffer, self._scan_tiles = torch.empty(0), 0
        mailbox = (self._bell, self._notes, self._token, self._out, self._lse, self._candidates, self._new_sketch)
        self._native = self._cuda.Decoder(
            store.layout, options.unit, size, self._rankings, recent_rows(store), room, [x.data_ptr() for x in mailbox]
        )
        self._workspace = torch.zeros(self._native.workspace_bytes(), dtype=torch.uint8, device=device)
        self._capture: tuple[int, cpu.Errand] | None = None

    def bytes(self) -> int:
        return self._workspace.nbytes + self._scan_buffer.nbytes

    def points_at(self, layer: int, residents: Sequence[Resident]) -> bool:
        return self._pointed.get(layer) == [resident.slots.get(layer) for resident in residents]

    def point(self, layer: int, residents: Sequence[Resident]) -> None:
        """Tells the kernels where the sequences' buffers for a layer now lie."""
        if self.points_at(layer, residents):
            return
        slots = [resident.slots[layer] for resident in residents]
        if (tiles := max(slot[3] for slot in slots)) > self._scan_tiles:
            self._scan_tiles, self._scan_buffer = tiles, torch.empty(0)
            self._scan_buffer = self._workspace.new_empty(self._native.scan_bytes(tiles))
            self._scan_memory.copy_(torch.tensor([self._scan_buffer.data_ptr(), tiles]), non_blocking=True)
        self._slots[layer].copy_(torch.tensor(slots), non_blocking=True)
        self._pointed[layer] = slots

    @property
    def expired(self) -> bool:
        """Whether one side gave up waiting for the other."""
        return bool(self._native.expired())

    def reset(self) -> None:
        """Makes the doorbell usable again. Nothing may be in flight."""
        self._bell.zero_()
        self._workspace.zero_()

    def step(self, batch: Batch, step: Step) -> torch.Tensor:
        layer, past, q, k, v, reach, scoring, index, mass = step
        shape = self._store.shape
        stream = torch.cuda.current_stream(self._device).cuda_stream
        out = q.new_empty(q.shape)
        if isinstance(past, torch.Tensor):
            past = self._reachable(stream, past)
        posted_q, posted_k, posted_v = self._token.split([shape.q_heads, shape.kv_heads, shape.kv_heads], 1)
        task = self._store.native.decode(
            batch._replace(lengths=self._notes[:, 0]),
            layer,
            posted_q,
            reach,
            scoring.scale,
            scoring.softcap,
            index,
            k=posted_k,
            v=posted_v,
            out=self._out,
            lse=self._lse,
            mass=mass,
            notes=self._notes,
            candidates=self._candidates,
            new_sketch=self._new_sketch if self._scans else None,
        )
        meanwhile = self._store.native.warm(batch, layer, self._bell) if WARM_CPU_CACHES else None
        arguments = (
            (self._workspace.data_ptr(), self._slots[layer].data_ptr(), self._scan_memory.data_ptr()),
            *map(describe, (q, k, v, out)),
            (past, 0, 0) if isinstance(past, int) else (0, past.data_ptr(), past.element_size()),
            reach,
            scoring.scale,
            scoring.softcap,
            PATIENCE_SECONDS,
        )
        # One native call queues the listener and the kernels, so that Ctrl-C cannot leave one without the other.
        self._native.step(
            stream, self._arm(stream, cpu.on_ring(task, self._bell, PATIENCE_SECONDS, meanwhile)), *arguments
        )
        return out

    def _reachable(self, stream: int, past: torch.Tensor) -> torch.Tensor:
        """A tensor that this GPU can read, holding what `past` holds when the step runs."""
        if past.is_cuda:
            return past.to(self._device, non_blocking=True)
        # A graph cannot read pageable memory, so a callback copies it.
        self._cuda.launch_host(stream, cpu.copy_call(past.view(1).view(torch.uint8), self._past[: past.nbytes]))
        return self._past.view(past.dtype)

    def _arm(self, stream: int, task: cpu.Task) -> int:
        """The callback that has the pool start listening, or 0: a whole graph needs only one."""
        capture = self._cuda.capture_id(stream)
        if capture and self._capture and self._capture[0] == capture:
            self._capture[1].add(task)
            return 0
        errand = cpu.Errand()
        errand.add(task)
        self._capture = (capture, errand) if capture else None
        return self._workers.host_call(errand)
