"""One GPU's part in the attention backend."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from sparse_kv.core.native import cpu
from sparse_kv.core.store import BlockStore, NativeBatch
from sparse_kv.gpu import streams
from sparse_kv.gpu.decoder import Decoder, Step
from sparse_kv.gpu.hot_rows import HotBudget
from sparse_kv.gpu.scratch import Scratch
from sparse_kv.gpu.sizes import candidates, tokens_at_once
from sparse_kv.gpu.state import GpuSequenceState
from sparse_kv.gpu.transfer import Transfer


class Kind(NamedTuple):
    """What steps have in common that share a decoder."""

    sequences: int
    tokens: int = 1  # of the only sequence, that select side by side

    def rows(self, states: Sequence[GpuSequenceState]) -> list[GpuSequenceState]:
        """Returns the state that each of the decoder's tokens belongs to."""
        return [*states[: self.sequences]] * self.tokens


class Device:
    """Runs writes and decode steps on one GPU, and knows what is in flight there."""

    def __init__(
        self,
        store: BlockStore,
        workers: cpu.Pool,
        transfer: Transfer,
        device: torch.device,
        scratch: Scratch | None = None,
    ) -> None:
        """`scratch` is that of another cache with the same heads and options, whose steps take turns with these."""
        self._store, self._workers, self.transfer, self._device = store, workers, transfer, device
        with streams.scope(device):
            self.scratch = scratch or Scratch(store, device)
        spare = store.options.gpu_cache_gb and store.options.scans_every_step
        self._budget = HotBudget(store, device) if spare else None
        self._write_stream = torch.cuda.Stream(device, priority=-1)
        self._decoders: dict[Kind, Decoder] = {}
        self.dtypes: dict[int, torch.dtype] = {}  # of the layers that run here
        self._decoding = False  # steps may be in flight
        self._captured = False  # a graph may start steps at any time

    def __del__(self) -> None:
        # Kernels in flight use the mailbox and the pinned blocks, which torch knows nothing about.
        with contextlib.suppress(Exception):
            if not torch.cuda.is_current_stream_capturing():
                self._wait()

    def bytes(self) -> int:
        return self.transfer.bytes() + self.scratch.bytes() + sum(x.bytes() for x in self._decoders.values())

    def new_state(self) -> GpuSequenceState:
        streams.refuse_capture(self._device, "a sequence's first call on a GPU")
        with streams.scope(self._device):
            return GpuSequenceState(self._store, self._device, self._budget)

    def synchronize(self) -> None:
        """Waits for the steps and writes in flight, and raises the first error among them."""
        streams.refuse_capture(self._device, "this call")
        self._wait()
        expired = [decoder for decoder in self._decoders.values() if decoder.expired]
        try:
            self._workers.sync()
        finally:
            with streams.scope(self._device):
                for decoder in expired:
                    decoder.reset()
        if expired:
            raise RuntimeError("the GPU stopped waiting for the CPU's part of a decode step")

    def check(self) -> None:
        """Raises the error of an earlier step, if there was one, once the steps queued after it have ended too."""
        try:
            self._workers.check()
        except Exception:
            with contextlib.suppress(ValueError, RuntimeError, MemoryError):
                self.synchronize()
            raise
        if any(decoder.expired for decoder in self._decoders.values()):
            self.synchronize()

    def begin_prefill(self) -> None:
        """Waits for the decode steps in flight."""
        streams.refuse_capture(self._device, "a prefill")
        if self._decoding or self._captured:
            self.synchronize()

    def reserve_prompt(
        self, state: GpuSequenceState, layer: int, length: int, dtype: torch.dtype, frees_hot_rows: bool
    ) -> None:
        """Makes room for a whole prompt at once, since growing with it would fragment the GPU's memory."""
        self.begin_prefill()
        with streams.scope(self._device):
            state.reserve(layer, length, dtype, prefill=True, frees_hot_rows=frees_hot_rows)

    @contextlib.contextmanager
    def writing(
        self, row: NativeBatch, state: GpuSequenceState, layer: int, k: torch.Tensor, v: torch.Tensor
    ) -> Iterator[None]:
        """Stores a chunk of one sequence, on the host and in its GPU state, beside the work that the block queues.

        A write pins pages, waits for the GPU twice, and launches many small kernels. On a stream of its own, none of
        that leaves the GPU idle. The block must not need the chunk's stored rows. Call `reserve_prompt` first.
        """
        past, main = int(row.lengths), torch.cuda.current_stream(self._device)
        self.transfer.claim(row, layer, len(k))
        self._write_stream.wait_stream(main)
        yield
        try:
            with streams.scope(self._device), torch.cuda.stream(self._write_stream):
                self.transfer.write(row, layer, past, k, v)
                state.write(layer, past, k, v, functools.partial(self.transfer.pieces, row, layer, dtype=k.dtype))
        finally:
            main.wait_stream(self._write_stream)

    def preload(self, row: NativeBatch, state: GpuSequenceState) -> None:
        """Fills the hot rows that a sequence has beyond the usual ones, if a prompt has added to it."""
        if not state.hot.to_preload or streams.capturing(self._device):
            return
        self.synchronize()
        with streams.scope(self._device):
            for layer in sorted(state.hot.to_preload):
                if not state.has_room(layer, dtype := state.ring.rows[layer].dtype):
                    state.reserve(layer, state.lengths[layer], dtype)
                state.hot.preload(layer, self.transfer, row, row.listed[0].length(layer))

    def decode(
        self, batch: NativeBatch, states: Sequence[GpuSequenceState], step: Step, announced: bool
    ) -> torch.Tensor:
        """Runs a step. If a graph captures it, `announced` says that `plan_replay` will precede each replay."""
        layer, tokens = step.layer, len(step.q) // len(states)
        kind = self._kind(states, tokens)
        if streams.capturing(self._device):
            if step.mass is not None:
                streams.refuse_capture(self._device, "a step with use_attn_sparsity")
            if not self._is_pointed(layer, states, kind) or self.dtypes[layer] != step.q.dtype:
                streams.refuse_capture(self._device, f"layer {layer}'s first call with this batch size and dtype")
            self._captured |= not announced
        else:
            self.check()
            self._plan_layer(layer, states, step.q.dtype, tokens)
        self._decoding = True
        with torch.cuda.device(self._device):
            out = self._decoders[kind].step(batch, len(states), step)
        if step.mass is not None:
            self.synchronize()
        return out

    def plan_replay(self, states: Sequence[GpuSequenceState], tokens: int) -> None:
        """Makes room for the decode steps that a graph will run. All layers go at once, since a token is waiting."""
        self._plan_layers(states, tokens)
        self._decoding = True

    def _plan_layers(self, states: Sequence[GpuSequenceState], tokens: int) -> None:
        kind = self._kind(states, tokens)
        pointed = kind in self._decoders and self._decoders[kind].points_at_all(kind.rows(states))
        if pointed and all(state.has_room_in_all() for state in states):
            for state in states:
                state.lengths = [length + tokens for length in state.lengths]
            return
        for layer, dtype in self.dtypes.items():
            self._plan_layer(layer, states, dtype, tokens)

    def attended(self, size: int) -> list[list[int]]:
        """Returns the positions that the GPU attended, per KV head, for the last of a batch of `size` sequences."""
        self.synchronize()
        return self._decoders[Kind(size)].attended(size - 1)

    def _kind(self, states: Sequence[GpuSequenceState], tokens: int) -> Kind:
        return Kind(len(states), tokens_at_once(self._store.options) if tokens > 1 else 1)

    def _is_pointed(self, layer: int, states: Sequence[GpuSequenceState], kind: Kind) -> bool:
        return kind in self._decoders and self._decoders[kind].points_at(layer, kind.rows(states))

    def _plan_layer(self, layer: int, states: Sequence[GpuSequenceState], dtype: torch.dtype, tokens: int) -> None:
        roomy = all(state.has_room(layer, dtype) for state in states)
        if not (roomy and self._is_pointed(layer, states, self._kind(states, tokens))):
            self.allocate(layer, states, dtype, tokens)
        for state in states:
            state.lengths[layer] += tokens

    def _wait(self) -> None:
        if self._decoding or self._captured:
            torch.cuda.synchronize(self._device)
        self._decoding = False
        self.transfer.finish()

    def allocate(self, layer: int, states: Sequence[GpuSequenceState], dtype: torch.dtype, tokens: int = 1) -> None:
        """Allocates all that a layer's decode steps over these sequences need, so that they can be captured."""
        with streams.scope(self._device):
            # One sequence's growth may take spare memory from another that has had its turn.
            while short := next((state for state in states if not state.has_room(layer, dtype)), None):
                short.reserve(layer, short.lengths[layer], dtype)
            tiles, kind = max(len(state.sketch.tiles.get(layer, ())) for state in states), self._kind(states, tokens)
            self.scratch.provide(
                size := len(kind.rows(states)), tiles, candidates(self._store.options, tiles * cpu.TILE)
            )
            self.dtypes[layer] = dtype
            if kind not in self._decoders:
                self._decoders[kind] = Decoder(self._store, self._workers, self.scratch, size)
            # A caller's graph over the first few may be replayed unannounced, and their buffers may just have moved.
            for each, decoder in self._decoders.items():
                if each.sequences <= len(states):
                    decoder.point(layer, each.rows(states))
