"""Moving blocks between the host store and one GPU. Bytes cross the bus in their stored format.

Whole blocks go by DMA, and the GPU encodes and decodes them. The ragged ends of a range go through the CPU, which
also owns the rows that the key transform keeps exact.
"""

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from sparse_kv.core import memory, native, pool
from sparse_kv.core.native import cpu, describe
from sparse_kv.core.store import BlockStore, NativeBatch

logger = logging.getLogger("sparse_kv")

RING_SLOTS = 2
PIECE_TOKENS, SMALL_PIECE_TOKENS = 32768, 8192
MAX_PINNED_BYTES = 2**62

Runs = list[tuple[int, int]]  # the address and size of each stretch of adjacent blocks
# Fills a ring buffer in place of a plain copy, given the stream, the piece's first block, its runs and the buffer.
Copier = Callable[[torch.cuda.Stream, int, Runs, torch.Tensor], None]

# Copies of a cache share a store, and a page can be pinned only once.
_pins: "weakref.WeakKeyDictionary[BlockStore, Any]" = weakref.WeakKeyDictionary()


def piece_tokens(store: BlockStore) -> int:
    return min(PIECE_TOKENS, SMALL_PIECE_TOKENS) if store.options.small_pieces else PIECE_TOKENS


@dataclass
class _Slot:
    """One buffer of the ring."""

    buffer: torch.Tensor
    filled: torch.cuda.Event = field(default_factory=torch.cuda.Event)
    emptied: torch.cuda.Event = field(default_factory=torch.cuda.Event)


class Transfer:
    """Copies between the store and one GPU, through a ring of buffers on streams of its own."""

    def __init__(self, store: BlockStore, workers: cpu.Pool, device: torch.device) -> None:
        self._store, self._workers, self._device = store, workers, device
        self._cuda = native.cuda()
        if store not in _pins:
            store.native.keep_pages()
            _pins[store] = self._cuda.PinnedMemory(store.native, MAX_PINNED_BYTES)
        self._pinned = _pins[store]
        self._block = store.options.block_size
        self._block_bytes = cpu.block_bytes(store.layout)
        self._exact = cpu.TILE if store.options.key_transform else 0  # the latest rows, which the CPU must handle
        self.piece_blocks = max(1, piece_tokens(store) // self._block)
        self.copy_streams = [torch.cuda.Stream(device)]  # the ring's pieces take them in turn
        self._depth = RING_SLOTS
        self._written = torch.cuda.Event()
        self._ring: list[_Slot] = []
        self.sent_bytes = 0  # across the bus, to the GPU
        self._ahead: list[tuple[Runs, _Slot]] = []  # sent before they were asked for
        memory.unpinnable.add(self)

    def unpin(self) -> bool:
        """Gives the store's pinned pages back for good. Its copies then go through the driver's buffers."""
        if not self._pinned.bytes():
            return False
        for other in [x for x in memory.unpinnable if isinstance(x, Transfer) and x._pinned is self._pinned]:
            torch.cuda.synchronize(other._device)
        self._pinned.give_up()
        logger.warning("Pinned host memory has run out, so the cache is no longer pinned, and prompts are read slower.")
        return True

    def release_pins(self) -> None:
        """Unpins the store, so that its pages can be freed. Each block is pinned again when it is next copied."""
        torch.cuda.synchronize(self._device)
        self._pinned.release()

    @property
    def copy_stream(self) -> torch.cuda.Stream:
        """The stream that the next piece will be copied on."""
        return self.copy_streams[0]

    @property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device)

    def resize(self, buffers: int, streams: int) -> None:
        """Sets the ring's depth and the number of copy streams, before the first piece."""
        self._depth, self.copy_streams = buffers, [torch.cuda.Stream(self._device) for _ in range(streams)]

    def claim(self, row: NativeBatch, layer: int, tokens: int) -> None:
        """Takes the blocks for a chunk, which `write` needs."""
        pool.run(self._workers, self._store.native.claim(row, layer, tokens, False))

    def write(self, row: NativeBatch, layer: int, past: int, k: torch.Tensor, v: torch.Tensor) -> None:
        """Stores a chunk. The host waits once for the stream, to check the values before anything changes."""
        cache, end, block = self._store.native, past + len(k), self._block
        first = -(-max(past, cpu.SINK_TOKENS if self._exact else 0) // block)
        last = (end - self._exact) // block
        runs = self._runs(row, layer, first, last)  # pinning takes a while, so it goes before the wait
        self._store.check_values(k, v)
        self._written.synchronize()
        if not runs:
            return self._write_on_host(row, layer, past, k, v)
        begin, stop = first * block - past, last * block - past
        self._write_on_host(row, layer, past, k[:begin], v[:begin])
        pool.run(self._workers, cache.claim(row._replace(lengths=past + begin), layer, stop - begin, True))
        self._write_on_host(row, layer, past + stop, k[stop:], v[stop:])
        stream = self._stream
        image = torch.empty((last - first) * self._block_bytes, dtype=torch.uint8, device=self._device)
        rows = describe(k[begin:]), describe(v[begin:])
        self._cuda.encode_blocks(stream.cuda_stream, self._store.layout, *rows, last - first, image.data_ptr())
        self._copy(stream, runs, image, to_device=False)
        self._written.record(stream)

    def pieces(
        self, row: NativeBatch, layer: int, begin: int, end: int, dtype: torch.dtype, copier: Copier | None = None
    ) -> Iterator[torch.Tensor]:
        """Yields rows as [2, tokens, kv_heads, head_dim]. Each piece's copy overlaps the work on the one before."""
        shape, block = self._store.shape, self._block
        for first, last in self._spans(begin, end):
            start, stop = first * block, min((first + self.piece_blocks) * block, end)
            rows = torch.empty(2, stop - start, shape.kv_heads, shape.head_dim, dtype=dtype, device=self._device)
            if first < last:
                self._fetch(self._runs(row, layer, first, last), first, last - first, rows, copier)
            sink = min(cpu.SINK_TOKENS, stop) if self._exact else 0
            for low, high in ((start, sink), (last * block, stop)):
                if low < high:
                    ragged = self._store.read(self._workers, row, layer, low, high, dtype, pin=True)
                    rows[:, low - start : high - start] = ragged.to(self._device, non_blocking=True)
            yield rows[:, max(0, begin - start) :]

    def final_blocks(self, length: int) -> int:
        """How many of a sequence's blocks are whole, and hold no rows that the CPU keeps more exactly."""
        return max(0, length - self._exact) // self._block

    def images(self, row: NativeBatch, layer: int, first: int, last: int) -> Iterator[tuple[int, int, int]]:
        """Brings blocks over as they are stored. Yields each piece's first block, its count and its address."""
        self._drop_ahead()
        for begin in range(first, last, self.piece_blocks):
            count = min(self.piece_blocks, last - begin)
            slot = self._send(self._runs(row, layer, begin, begin + count), begin, count, None)
            self._stream.wait_event(slot.filled)
            yield begin, count, slot.buffer.data_ptr()
            slot.emptied.record(self._stream)

    @contextlib.contextmanager
    def reading_ahead(self, row: NativeBatch, layer: int, end: int) -> Iterator[None]:
        """Starts copying the first pieces before `end`. Their rows must not change inside the `with` block.

        A write waits for the layer before, and the bus would stand idle through that and the write itself.
        """
        try:
            for first, last in self._spans(0, end)[: self._depth]:
                if first < last:
                    runs = self._runs(row, layer, first, last)
                    self._ahead.append((runs, self._send(runs, first, last - first, None)))
            yield
        finally:
            self._drop_ahead()

    def finish(self) -> None:
        """Waits until the host has every block that was written."""
        self._written.synchronize()

    def bytes(self) -> int:
        return sum(len(slot.buffer) for slot in self._ring)

    def _write_on_host(self, row: NativeBatch, layer: int, past: int, k: torch.Tensor, v: torch.Tensor) -> None:
        if len(k):
            rows = torch.stack([k, v]).cpu()
            pool.run(self._workers, self._store.native.write(row._replace(lengths=past), layer, rows[:1], rows[1:]))

    def _runs(self, row: NativeBatch, layer: int, first: int, last: int) -> Runs:
        """Finds where a range of the sequence's blocks lies, and pins it where the system allows."""
        base = self._store.native.address(layer)
        adjacent = row.listed[0].block_runs(first, last) if first < last else []
        runs = [(base + block * self._block_bytes, count * self._block_bytes) for block, count in adjacent]
        for address, size in runs:
            if refusal := self._pinned.pin(address, size):
                logger.warning("Cannot pin more host memory (%s). Copies go through the driver's buffers.", refusal)
        return runs

    def _copy(self, stream: torch.cuda.Stream, runs: Runs, image: torch.Tensor, to_device: bool) -> None:
        on_device = image.data_ptr()
        for address, size in runs:
            self._pinned.copy(stream.cuda_stream, address, on_device, size, to_device)
            on_device += size
            self.sent_bytes += size * to_device

    def _spans(self, begin: int, end: int) -> list[tuple[int, int]]:
        """Returns each piece's first block, and the end of the piece's blocks that go by DMA."""
        whole = self.final_blocks(end)
        firsts = range(begin // self._block, -(-end // self._block) if begin < end else 0, self.piece_blocks)
        return [(first, max(first, min(first + self.piece_blocks, whole))) for first in firsts]

    def _send(self, runs: Runs, first: int, blocks: int, copier: Copier | None) -> _Slot:
        if not self._ring or len(self._ring[0].buffer) < blocks * self._block_bytes:
            torch.cuda.synchronize(self._device)  # torch cannot know which streams still use the old buffers
            size = min(self.piece_blocks, 2 * blocks) * self._block_bytes
            self._ring = [_Slot(torch.empty(size, dtype=torch.uint8, device=self._device)) for _ in range(self._depth)]
        slot = self._ring.pop(0)
        self._ring.append(slot)
        self.copy_stream.wait_event(self._written)
        self.copy_stream.wait_event(slot.emptied)
        if copier is None:
            self._copy(self.copy_stream, runs, slot.buffer, to_device=True)
        else:
            copier(self.copy_stream, first, runs, slot.buffer)
        slot.filled.record(self.copy_stream)
        self.copy_streams.append(self.copy_streams.pop(0))
        return slot

    def _drop_ahead(self) -> None:
        while self._ahead:
            _, slot = self._ahead.pop()
            self._stream.wait_event(slot.filled)
            slot.emptied.record(self._stream)

    def _fetch(self, runs: Runs, first: int, blocks: int, rows: torch.Tensor, copier: Copier | None) -> None:
        if self._ahead and self._ahead[0][0] == runs and copier is None:
            _, slot = self._ahead.pop(0)
        else:
            self._drop_ahead()
            slot = self._send(runs, first, blocks, copier)
        stream = self._stream
        stream.wait_event(slot.filled)
        self._cuda.decode_blocks(
            stream.cuda_stream, self._store.layout, slot.buffer.data_ptr(), blocks, describe(rows[0]), describe(rows[1])
        )
        slot.emptied.record(stream)
