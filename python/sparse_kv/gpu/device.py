"""One GPU's part in the attention backend."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch

from sparse_kv.core.native import cpu
from sparse_kv.core.store import BlockStore, NativeBatch
from sparse_kv.gpu import streams
from sparse_kv.gpu.decoder import Decoder, Extender, Launcher, Step
from sparse_kv.gpu.hot_rows import HotBudget
from sparse_kv.gpu.scratch import Scratch
from sparse_kv.gpu.sizes import candidates, extend_candidates, padded_tokens, sketch_tiles
from sparse_kv.gpu.state import GpuSequenceState
from sparse_kv.gpu.transfer import Transfer


class Device:
    """Runs writes, decode steps and extend steps on one GPU, and knows what is in flight there."""

    def __init__(self, store: BlockStore, workers: cpu.Pool, transfer: Transfer, device: torch.device) -> None:
        self._store, self._workers, self.transfer, self._device = store, workers, transfer, device
        with streams.scope(device):
            self._scratch, self._extend_scratch = Scratch(store, device), Scratch(store, device, extend=True)
        spare = store.options.gpu_cache_gb and store.options.scans_every_step
        self._budget = HotBudget(store, device) if spare else None
        self._write_stream = torch.cuda.Stream(device, priority=-1)
        self._decoders: dict[int, Decoder] = {}  # by batch size
        self._extenders: dict[int, Extender] = {}  # by padded tokens
        self._sliding = 0  # the widest sliding window that an extend step has met
        self.dtypes: dict[int, torch.dtype] = {}  # of the layers that run here
        self._decoding = False  # steps may be in flight
        self._captured = False  # a graph may start steps at any time

    def __del__(self) -> None:
        # Kernels in flight use the mailbox and the pinned blocks, which torch knows nothing about.
        with contextlib.suppress(Exception):
            if not torch.cuda.is_current_stream_capturing():
                self._wait()

    def bytes(self) -> int:
        scratch = self._scratch.bytes() + self._extend_scratch.bytes()
        return self.transfer.bytes() + scratch + sum(launcher.bytes() for launcher in self._launchers())

    def _launchers(self) -> list[Launcher]:
        return [*self._decoders.values(), *self._extenders.values()]

    def new_state(self) -> GpuSequenceState:
        streams.refuse_capture(self._device, "a sequence's first call on a GPU")
        with streams.scope(self._device):
            return GpuSequenceState(self._store, self._device, self._budget)

    def synchronize(self) -> None:
        """Waits for the steps and writes in flight, and raises the first error among them."""
        streams.refuse_capture(self._device, "this call")
        self._wait()
        expired = [launcher for launcher in self._launchers() if launcher.expired]
        try:
            self._workers.sync()
        finally:
            with streams.scope(self._device):
                for launcher in expired:
                    launcher.reset()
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
        if any(launcher.expired for launcher in self._launchers()):
            self.synchronize()

    def begin_prefill(self) -> None:
        """Waits for the decode steps in flight."""
        streams.refuse_capture(self._device, "a prefill")
        if self._decoding or self._captured:
            self.synchronize()

    @contextlib.contextmanager
    def writing(
        self, row: NativeBatch, state: GpuSequenceState, layer: int, k: torch.Tensor, v: torch.Tensor, remaining: int
    ) -> Iterator[None]:
        """Stores a chunk of one sequence, on the host and in its GPU state, beside the work that the block queues.

        A write pins pages, waits for the GPU twice, and launches many small kernels. On a stream of its own, none of
        that leaves the GPU idle. The block must not need the chunk's stored rows. The state makes room for the
        prompt's `remaining` tokens at once, since growing with it would fragment the GPU's memory.
        """
        self.begin_prefill()
        past, main = int(row.lengths), torch.cuda.current_stream(self._device)
        with streams.scope(self._device):
            state.reserve(layer, past + len(k) + remaining, k.dtype, prefill=True)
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

    def decode(self, batch: NativeBatch, states: Sequence[GpuSequenceState], step: Step) -> torch.Tensor:
        layer, size = step.layer, len(states)
        if streams.capturing(self._device):
            if step.mass is not None:
                streams.refuse_capture(self._device, "a step with use_attn_sparsity")
            ready = size in self._decoders and self._decoders[size].points_at(layer, states)
            if not ready or self.dtypes[layer] != step.q.dtype:
                streams.refuse_capture(self._device, f"layer {layer}'s first call with this batch size and dtype")
            self._captured = True
        else:
            self.check()
            self._plan_layer(layer, states, step.q.dtype)
        self._decoding = True
        with torch.cuda.device(self._device):
            out = self._decoders[size].step(batch, step)
        if step.mass is not None:
            self.synchronize()
        return out

    def extend(
        self, batch: NativeBatch, state: GpuSequenceState, step: Step, real: torch.Tensor | None
    ) -> torch.Tensor:
        """Runs an extend step. In a graph its tokens are padded, and `real` counts the others."""
        size = padded_tokens(len(step.q))
        if streams.capturing(self._device):
            if size not in self._extenders or not self._extenders[size].points_at(step.layer, [state]):
                streams.refuse_capture(self._device, f"layer {step.layer}'s first extend step of this size")
            self._captured = True
        else:
            self.check()
            self._sliding, self.dtypes[step.layer] = max(self._sliding, step.params.sliding), step.q.dtype
            self._plan_extend(step.layer, state, len(step.q))
        self._decoding = True
        with torch.cuda.device(self._device):
            return self._extenders[size].step(batch, step, real)

    def reserve_extend(self, length: int, tokens: int) -> None:
        """Allocates the working memory of extend steps up to this length, so that none has to wait for that."""
        with streams.scope(self._device):
            self._provide_extend(sketch_tiles(self._store, length), tokens)

    def plan_extend_replay(self, state: GpuSequenceState, tokens: int) -> None:
        """Makes room for an extend step that a graph will run."""
        for layer in self.dtypes:
            self._plan_extend(layer, state, tokens)

    def plan_replay(self, states: Sequence[GpuSequenceState], tokens: int) -> None:
        """Makes room for the decode steps that a graph will run. All layers go at once, since a token is waiting."""
        decoder = self._decoders.get(len(states))
        if decoder and decoder.points_at_all(states) and all(state.has_room_in_all() for state in states):
            for state in states:
                state.lengths = [length + tokens for length in state.lengths]
            return
        for layer, dtype in self.dtypes.items():
            self._plan_layer(layer, states, dtype, tokens)

    def attended(self, size: int) -> list[list[int]]:
        """Returns the positions that the GPU attended, per KV head, for the last of a batch of `size` sequences."""
        self.synchronize()
        return self._decoders[size].attended(size - 1)

    def extended(self, tokens: int) -> list[list[int]]:
        """Returns the positions that the first of an extend step's tokens attended, per KV head."""
        self.synchronize()
        return self._extenders[padded_tokens(tokens)].attended(0)

    def _plan_layer(self, layer: int, states: Sequence[GpuSequenceState], dtype: torch.dtype, tokens: int = 1) -> None:
        decoder = self._decoders.get(len(states))
        roomy = all(state.has_room(layer, dtype) for state in states)
        if not (roomy and decoder and decoder.points_at(layer, states)):
            self.allocate(layer, states, dtype)
        for state in states:
            state.lengths[layer] += tokens

    def _plan_extend(self, layer: int, state: GpuSequenceState, tokens: int) -> None:
        extender = self._extenders.get(size := padded_tokens(tokens))
        if not (state.has_room(layer, self.dtypes[layer]) and extender and extender.points_at(layer, [state])):
            with streams.scope(self._device):
                if not state.has_room(layer, self.dtypes[layer]):
                    state.reserve(layer, state.lengths[layer], self.dtypes[layer])
                self._provide_extend(len(state.sketch.tiles[layer]), size)
                if size not in self._extenders:
                    self._extenders[size] = Extender(self._store, self._workers, self._extend_scratch, 1, size)
                self._extenders[size].point(layer, [state])
        state.lengths[layer] += tokens

    def _provide_extend(self, tiles: int, tokens: int) -> None:
        room = extend_candidates(self._store.options, tiles * cpu.TILE, padded_tokens(tokens), self._sliding)
        self._extend_scratch.provide(1, tiles, room)

    def _wait(self) -> None:
        if self._decoding or self._captured:
            torch.cuda.synchronize(self._device)
        self._decoding = False
        self.transfer.finish()

    def allocate(self, layer: int, states: Sequence[GpuSequenceState], dtype: torch.dtype) -> None:
        """Allocates all that a layer's decode steps over these sequences need, so that they can be captured."""
        with streams.scope(self._device):
            # One sequence's growth may take spare memory from another that has had its turn.
            while short := next((state for state in states if not state.has_room(layer, dtype)), None):
                short.reserve(layer, short.lengths[layer], dtype)
            tiles = max(len(state.sketch.tiles.get(layer, ())) for state in states)
            self._scratch.provide(len(states), tiles, candidates(self._store.options, tiles * cpu.TILE))
            self.dtypes[layer] = dtype
            if len(states) not in self._decoders:
                self._decoders[len(states)] = Decoder(self._store, self._workers, self._scratch, len(states))
            # A caller's graph over the first few may be replayed unannounced, and their buffers may just have moved.
            for size, decoder in self._decoders.items():
                if size <= len(states):
                    decoder.point(layer, states[:size])
