"""One GPU's part in a batch of sequences."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from sparse_kv.core.native import cpu
from sparse_kv.core.options import Reach
from sparse_kv.core.store import Batch, Store
from sparse_kv.gpu import streams
from sparse_kv.gpu.decoder import Decoder
from sparse_kv.gpu.resident import HEADROOM, Resident
from sparse_kv.gpu.transfer import Transfer
from sparse_kv.ops.prefill import Scoring


class Device:
    def __init__(self, store: Store, workers: cpu.Pool, device: torch.device) -> None:
        _refuse_capture(device, "the first call on a GPU")
        self._store, self._workers, self._device = store, workers, device
        self.transfer = Transfer(store, workers, device)
        self._residents: list[Resident] = []
        self._decoders: dict[int, Decoder] = {}  # by batch size
        self._dtypes: dict[int, torch.dtype] = {}  # of the layers that run here
        self._room: dict[tuple[int, int], int] = {}  # per layer and batch size, the length last provided for
        self._steps = [0] * store.shape.layers  # a bound on each layer's length, for steps that give none
        self._decoding = False  # steps may be in flight
        self._captured = False  # a graph may start steps at any time

    def __del__(self) -> None:
        # Kernels in flight use the mailbox and the pinned blocks, which torch knows nothing about.
        with contextlib.suppress(Exception):
            if not torch.cuda.is_current_stream_capturing():
                self._wait()

    def bytes(self) -> int:
        parts: list[Any] = [self.transfer, *self._residents, *self._decoders.values()]
        return sum(part.bytes() for part in parts)

    def settle(self) -> None:
        """Waits for the steps and writes in flight, and raises the first error among them."""
        _refuse_capture(self._device, "this call")
        self._wait()
        expired = [decoder for decoder in self._decoders.values() if decoder.expired]
        try:
            self._workers.sync()
        finally:
            with self._scope():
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

    def write(self, row: Batch, b: int, rows: int, layer: int, k: torch.Tensor, v: torch.Tensor) -> None:
        _refuse_capture(self._device, "a prefill")
        if self._decoding or self._captured:
            self.settle()
        past = int(row.lengths)
        with self._scope():
            self._provide(layer, rows, past + len(k), k.dtype)
            self.transfer.write(row, layer, past, k, v)
            self._residents[b].write(
                layer, past, k, v, lambda begin, end: self.transfer.pieces(row, layer, begin, end, k.dtype)
            )
        self._steps[layer] = past + len(k) if rows == 1 else max(self._steps[layer], past + len(k))

    def decode(
        self,
        batch: Batch,
        layer: int,
        past: torch.Tensor | int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        reach: Reach,
        scoring: Scoring,
        index: int,
        mass: torch.Tensor | None,
    ) -> torch.Tensor:
        if streams.capturing(self._device):
            if mass is not None:
                _refuse_capture(self._device, "a step with use_attn_sparsity")
            if (layer, len(q)) not in self._room or self._dtypes[layer] != q.dtype:
                _refuse_capture(self._device, f"layer {layer}'s first call with this batch size and dtype")
            self._captured = True
        else:
            self.check()
            with self._scope():
                self._provide(layer, len(q), self._steps[layer], q.dtype)
            self._steps[layer] += 1
        self._decoding = True
        with torch.cuda.device(self._device):
            out = self._decoders[len(q)].step(batch, layer, past, q, k, v, reach, scoring, index, mass)
        if mass is not None:
            self.settle()
        return out

    def expect_step(self, length: int) -> None:
        for (layer, size), provided in self._room.items():
            self._steps[layer] = length + 1
            if length > provided:
                with self._scope():
                    self._provide(layer, size, length, self._dtypes[layer])

    def truncate(self, b: int, length: int) -> None:
        if b < len(self._residents):
            with self._scope():
                self._residents[b].progress.clamp_(max=length)
        if len(self._residents) == 1:
            self._steps = [min(steps, length) for steps in self._steps]

    def select(self, rows: Sequence[int]) -> "Device":
        other = copy.copy(self)
        other._decoders, other._room, other._captured = {}, {}, False
        other._dtypes, other._steps = dict(self._dtypes), list(self._steps)
        with self._scope():
            other._residents = [self._residents[b].clone() for b in rows]
            for layer, dtype in self._dtypes.items() if rows else ():
                other._provide(layer, len(rows), self._steps[layer], dtype)
        return other

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        """Our buffers outlive calls, so they must be writable whether or not the next one is in inference mode."""
        with torch.cuda.device(self._device), torch.inference_mode():
            yield

    def _wait(self) -> None:
        if self._decoding or self._captured:
            torch.cuda.synchronize(self._device)
        self._decoding = False
        self.transfer.finish()

    def _provide(self, layer: int, size: int, length: int, dtype: torch.dtype) -> None:
        """Allocates all that decode steps of this batch size need, so that they can be captured."""
        if length <= self._room.get((layer, size), -1) and self._dtypes[layer] == dtype:
            return
        while len(self._residents) < size:
            self._residents.append(Resident(self._store, self._device))
        if size not in self._decoders:
            self._decoders[size] = Decoder(self._store, self._workers, self._device, size)
        moved = [resident.reserve(layer, length, dtype) for resident in self._residents[:size]]
        self._dtypes[layer] = dtype
        if any(moved) or (layer, size) not in self._room:
            self._room[layer, size] = 0
            for other_size, decoder in self._decoders.items():
                if (layer, other_size) in self._room:
                    decoder.point(layer, self._residents)
        self._room[layer, size] = length + HEADROOM // 16


def _refuse_capture(device: torch.device, what: str) -> None:
    if streams.capturing(device):
        raise RuntimeError(f"{what} cannot be captured in a CUDA graph; run it before the capture")
