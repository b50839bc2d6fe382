"""One GPU's part in a batch of sequences."""

import contextlib
import copy
from collections.abc import Sequence

import torch

from sparse_kv.core.native import cpu
from sparse_kv.core.store import Batch, Store
from sparse_kv.gpu import streams
from sparse_kv.gpu.decoder import Decoder, Step
from sparse_kv.gpu.resident import Resident
from sparse_kv.gpu.scratch import Scratch
from sparse_kv.gpu.transfer import Transfer


class Device:
    def __init__(self, store: Store, workers: cpu.Pool, device: torch.device) -> None:
        _refuse_capture(device, "the first call on a GPU")
        self._store, self._workers, self._device = store, workers, device
        self.transfer = Transfer(store, workers, device)
        with streams.scope(device):
            self._scratch = Scratch(store, device)
        self._decoders: dict[int, Decoder] = {}  # by batch size
        self._dtypes: dict[int, torch.dtype] = {}  # of the layers that run here
        self._decoding = False  # steps may be in flight
        self._captured = False  # a graph may start steps at any time

    def __del__(self) -> None:
        # Kernels in flight use the mailbox and the pinned blocks, which torch knows nothing about.
        with contextlib.suppress(Exception):
            if not torch.cuda.is_current_stream_capturing():
                self._wait()

    def bytes(self) -> int:
        return (
            self.transfer.bytes() + self._scratch.bytes() + sum(decoder.bytes() for decoder in self._decoders.values())
        )

    def twin(self) -> "Device":
        """For a copy of the cache: it shares the transfer ring, and has its own doorbells."""
        other = copy.copy(self)
        other._decoders, other._dtypes, other._captured = {}, dict(self._dtypes), False
        with streams.scope(self._device):
            other._scratch = Scratch(self._store, self._device)
        return other

    def new_resident(self) -> Resident:
        _refuse_capture(self._device, "a sequence's first call on a GPU")
        with streams.scope(self._device):
            return Resident(self._store, self._device)

    def settle(self) -> None:
        """Waits for the steps and writes in flight, and raises the first error among them."""
        _refuse_capture(self._device, "this call")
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
        """Raises the error of an earlier step, if there was one, after those in its wake have failed too."""
        try:
            self._workers.check()
        except Exception:
            with contextlib.suppress(ValueError, RuntimeError, MemoryError):
                self.settle()
            raise
        if any(decoder.expired for decoder in self._decoders.values()):
            self.settle()

    def reading_ahead(self, row: Batch, layer: int) -> contextlib.AbstractContextManager[None]:
        """Around a `write` that a read of all the tokens before it follows."""
        self._begin_prefill()
        past = int(row.lengths)
        return self.transfer.reading_ahead(row, layer, past if past <= row.sequences[0].length(layer) else 0)

    def write(
        self, row: Batch, residents: Sequence[Resident], b: int, layer: int, k: torch.Tensor, v: torch.Tensor
    ) -> None:
        """Stores a chunk of sequence `b` of a batch."""
        self._begin_prefill()
        past = int(row.lengths)
        with streams.scope(self._device):
            residents[b].reserve(layer, past + len(k), k.dtype)
            self._provide(layer, residents, k.dtype)
            self.transfer.write(row, layer, past, k, v)
            residents[b].write(
                layer, past, k, v, lambda begin, end: self.transfer.pieces(row, layer, begin, end, k.dtype)
            )

    def decode(self, batch: Batch, residents: Sequence[Resident], step: Step) -> torch.Tensor:
        layer, size = step.layer, len(residents)
        if streams.capturing(self._device):
            if step.mass is not None:
                _refuse_capture(self._device, "a step with use_attn_sparsity")
            ready = size in self._decoders and self._decoders[size].points_at(layer, residents)
            if not ready or self._dtypes[layer] != step.q.dtype:
                _refuse_capture(self._device, f"layer {layer}'s first call with this batch size and dtype")
            self._captured = True
        else:
            self.check()
            self._expect(layer, residents, step.q.dtype)
        self._decoding = True
        with torch.cuda.device(self._device):
            out = self._decoders[size].step(batch, step)
        if step.mass is not None:
            self.settle()
        return out

    def expect_step(self, residents: Sequence[Resident]) -> None:
        """A token waits for this, so the usual case takes all layers at once."""
        decoder = self._decoders.get(len(residents))
        if decoder and decoder.points_at_all(residents) and all(resident.has_room_in_all() for resident in residents):
            for resident in residents:
                resident.lengths = [length + 1 for length in resident.lengths]
            return
        for layer, dtype in self._dtypes.items():
            self._expect(layer, residents, dtype)

    def attended(self, size: int) -> list[list[int]]:
        """What the GPU itself attended of the last sequence, per KV head, at the latest step over so many."""
        self.settle()
        return self._decoders[size].attended(size - 1)

    def _expect(self, layer: int, residents: Sequence[Resident], dtype: torch.dtype) -> None:
        decoder = self._decoders.get(len(residents))
        roomy = all(resident.has_room(layer, dtype) for resident in residents)
        if not (roomy and decoder and decoder.points_at(layer, residents)):
            with streams.scope(self._device):
                self._provide(layer, residents, dtype)
        for resident in residents:
            resident.lengths[layer] += 1

    def _begin_prefill(self) -> None:
        _refuse_capture(self._device, "a prefill")
        if self._decoding or self._captured:
            self.settle()

    def _wait(self) -> None:
        if self._decoding or self._captured:
            torch.cuda.synchronize(self._device)
        self._decoding = False
        self.transfer.finish()

    def _provide(self, layer: int, residents: Sequence[Resident], dtype: torch.dtype) -> None:
        """Allocates all that decode steps over these sequences need, so that they can be captured."""
        for resident in residents:
            if not resident.has_room(layer, dtype):
                resident.reserve(layer, resident.lengths[layer], dtype)
        self._scratch.provide(layer, residents)
        self._dtypes[layer] = dtype
        if len(residents) not in self._decoders:
            self._decoders[len(residents)] = Decoder(self._store, self._workers, self._scratch, len(residents))
        # A graph over the first few of them may be replayed unannounced, and their buffers may just have moved.
        for size, decoder in self._decoders.items():
            if size <= len(residents):
                decoder.point(layer, residents[:size])


def _refuse_capture(device: torch.device, what: str) -> None:
    if streams.capturing(device):
        raise RuntimeError(f"{what} cannot be captured in a CUDA graph; run it before the capture")
