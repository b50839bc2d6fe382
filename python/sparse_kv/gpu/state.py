"""What one sequence keeps on a GPU: its sink, its latest rows, its sketch and its hot rows."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch

from sparse_kv.core import native
from sparse_kv.core.native import cpu, describe
from sparse_kv.core.store import BlockStore
from sparse_kv.gpu import streams
from sparse_kv.gpu.hot_rows import HotBudget, HotRows
from sparse_kv.gpu.sizes import HEADROOM, recent_rows, sketch_tiles

# A sketch this large gets fresh memory. Cut from a freed activation, it would keep the rest of that from reuse.
LARGE_SKETCH_BYTES = 96 << 20
Stored = Callable[[int, int], Iterable[torch.Tensor]]  # gives the host's rows between two positions, in pieces


class Slot(NamedTuple):
    """Where the kernels find one layer's buffers: csrc/cuda/sequence_state.h's GraphSlot."""

    progress: int
    rows: int
    sketch: int
    tiles: int
    hot: int
    hot_sets: int
    blocks: tuple[int, ...]  # the block table, and the engine's keys and values


class Ring:
    """Each layer's sink and latest rows, unquantized. New rows overwrite the oldest of the latest."""

    def __init__(self, store: BlockStore, device: torch.device) -> None:
        self._shape, self._device, self.recent = store.shape, device, recent_rows(store.options)
        self.rows: dict[int, torch.Tensor] = {}  # [2, sink + recent, kv_heads, head_dim]

    def reserve(self, layer: int, dtype: torch.dtype) -> None:
        if layer not in self.rows:
            size = (2, cpu.SINK_TOKENS + self.recent, self._shape.kv_heads, self._shape.head_dim)
            self.rows[layer] = torch.empty(size, dtype=dtype, device=self._device)
        if self.rows[layer].dtype != dtype:
            raise TypeError(f"the keys have dtype {dtype}, and this layer's earlier ones had {self.rows[layer].dtype}")

    def places(self, begin: int, end: int) -> torch.Tensor:
        """Returns the places in `rows` of these recent positions."""
        return torch.arange(begin, end, device=self._device) % self.recent + cpu.SINK_TOKENS

    def write(self, layer: int, past: int, k: torch.Tensor, v: torch.Tensor) -> None:
        sink, end = cpu.SINK_TOKENS, past + len(k)
        places = self.places(max(past, end - self.recent), end)
        for target, source in zip(self.rows[layer], (k, v), strict=True):
            target[places] = source[-len(places) :]
            if past < sink:
                target[past : min(sink, end)] = source[: sink - past]


class Sketch:
    """Each layer's sketch of its keys, from which the GPU estimates every token's score."""

    def __init__(self, store: BlockStore, device: torch.device) -> None:
        self._store, self._device = store, device
        self.tiles: dict[int, torch.Tensor] = {}  # bytes [tiles, kv_heads, tile]

    def reserve(self, layer: int, length: int) -> torch.Tensor | None:
        """Makes room for this length, if the selector scans a sketch. Returns the buffer that the layer had before."""
        store, old, limit = self._store, self.tiles.get(layer), self._store.options.max_seq_len
        if store.options.scans_all and (old is None or len(old) <= store.tile_index(min(limit, length + HEADROOM))):
            size = (sketch_tiles(store, length), store.shape.kv_heads, cpu.sketch_bytes(store.layout))
            if math.prod(size) >= LARGE_SKETCH_BYTES:
                torch.cuda.empty_cache()
            self.tiles[layer] = torch.empty(size, dtype=torch.uint8, device=self._device)
            if old is not None:
                self.tiles[layer][: len(old)] = old
        return old

    def write(self, layer: int, begin: int, past: int, k: torch.Tensor, stored: Stored) -> int:
        """Sketches every full tile from `begin` on, and returns where they end."""
        store, left, address = self._store, k[:0], self.tiles[layer].data_ptr()
        for piece in itertools.chain((rows[0] for rows in stored(begin, past)), [k]):
            keys = torch.cat([left, piece]) if len(left) else piece
            end = store.tile_begin(begin + len(keys))
            first, count = store.tile_index(begin), store.tile_index(end) - store.tile_index(begin)
            if count:
                stream = torch.cuda.current_stream(k.device).cuda_stream
                native.cuda().sketch_tiles(stream, store.layout, describe(keys), first, count, address)
            left, begin = keys[end - begin :], end
        return begin


class GpuSequenceState:
    """One sequence's buffers on one GPU, for the layers that run there."""

    def __init__(self, store: BlockStore, device: torch.device, budget: HotBudget | None = None) -> None:
        self.store, self.device, self._budget = store, device, budget
        # Per layer, csrc/cuda/sequence_state.h's Progress. Every field is a position, so a rewind clamps them all.
        self.progress = torch.zeros(store.shape.layers, 4, dtype=torch.int32, device=device)
        self.ring, self.sketch, self.hot = Ring(store, device), Sketch(store, device), HotRows(store, device)
        self.lengths = [0] * store.shape.layers  # bounds, since a step's length may be known only on the GPU
        self.slots: dict[int, Slot] = {}
        self._provided: dict[int, int] = {}  # the length at which to reserve again
        self._block_places: list[int] = []  # of the first blocks, among the engine's
        self._block_table = torch.empty(0)
        self._blocks: dict[int, tuple[int, ...]] = {}  # by layer, the slot's field for those

    def clone(self) -> "GpuSequenceState":
        """A copy without hot rows. It gets only the usual number, since beam search makes copies at every step."""
        with streams.scope(self.device):
            other = GpuSequenceState(self.store, self.device)
            other.progress.copy_(self.progress)
            other.ring.rows = {layer: rows.clone() for layer, rows in self.ring.rows.items()}
            other.sketch.tiles = {layer: tiles.clone() for layer, tiles in self.sketch.tiles.items()}
        other.lengths = list(self.lengths)
        return other

    def truncate(self, length: int, *, forget_hot: bool = False) -> None:
        """Rewinds to `length`. The next write or step drops the stale hot rows, provided that it starts there."""
        with streams.scope(self.device):
            self.progress.clamp_(max=length)
            for layer in self.hot.words:
                self.hot.rewind(layer, length, forget=forget_hot or not length)
        self.lengths = [min(own, length) for own in self.lengths]

    def bytes(self) -> int:
        return sum(x.nbytes for part in (self.ring.rows, self.sketch.tiles, self.hot.words) for x in part.values())

    def has_room(self, layer: int, dtype: torch.dtype) -> bool:
        return self.lengths[layer] <= self._provided.get(layer, -1) and self.ring.rows[layer].dtype == dtype

    def has_room_in_all(self) -> bool:
        return max(self.lengths) <= min(self._provided.values(), default=-1)

    def reserve(
        self, layer: int, length: int, dtype: torch.dtype, *, prefill: bool = False, frees_hot_rows: bool = False
    ) -> None:
        """Makes room for a sequence of this length. Addresses may change.

        A `prefill` leaves spare memory for `preload` to take, since growing with every chunk would fragment it.
        """
        self.ring.reserve(layer, dtype)
        _outgrown = self.sketch.reserve(layer, length)  # held to the end, or the hot rows could be cut from it
        if self._budget is not None:
            self._budget.update(self, length, dtype)
        if frees_hot_rows:
            self.free_hot_rows()
        else:
            self.hot.reserve(layer, length, with_extra=not prefill)
        sketch, hot = (part.get(layer, torch.empty(0)) for part in (self.sketch.tiles, self.hot.words))
        self.slots[layer] = Slot(
            progress=self.progress[layer].data_ptr(),
            rows=self.ring.rows[layer].data_ptr(),
            sketch=sketch.data_ptr(),
            tiles=len(sketch),
            hot=hot.data_ptr(),
            hot_sets=self.hot.sets(layer),
            blocks=self._blocks.get(layer, (0, 0, 0)),
        )
        room = length + min(HEADROOM // 16, max(cpu.TILE, length // 8))
        self._provided[layer] = -1 if frees_hot_rows or (prefill and self._budget) else room
        if prefill and self._budget:
            self.hot.to_preload.add(layer)

    def free_hot_rows(self, layers: list[int] | None = None) -> None:
        """Frees the hot rows of some layers, or of all. Their next decode step starts with none."""
        for layer in list(self.hot.words) if layers is None else layers:
            self.hot.free(layer)
            self._provided[layer] = -1

    def use_blocks(self, places: list[int], rows: Mapping[int, torch.Tensor]) -> None:
        """Says at which places dense steps find the first blocks, in each layer's [2, tokens, heads, head_dim]."""
        if places == self._block_places:
            return
        with streams.scope(self.device):
            if not self._blocks:
                most = self.store.options.max_seq_len // self.store.options.block_size
                table = self._block_table = torch.zeros(1 + most, dtype=torch.int32, device=self.device)
                self._blocks = {layer: tuple(x.data_ptr() for x in (table, *own)) for layer, own in rows.items()}
                self._provided = {}
            self._block_table[: 1 + len(places)] = torch.tensor([len(places), *places], dtype=torch.int32, device="cpu")
        self._block_places = places

    def write(self, layer: int, past: int, k: torch.Tensor, v: torch.Tensor, stored: Stored) -> None:
        """Adds a chunk to the ring and the sketch. `stored` gives the host's rows, for tiles that began earlier."""
        length, recent_begin, sink_end, sketched = self.progress[layer].tolist()
        end = past + len(k)
        self.ring.write(layer, past, k, v)
        recent_begin = max(past if past > length else min(recent_begin, past), end - self.ring.recent)
        sink_end = min(end, cpu.SINK_TOKENS) if past <= sink_end else sink_end
        self.hot.rewind(layer, past, forget=True)
        if layer in self.hot.preloaded:
            self.hot.to_preload.add(layer)
        if layer in self.sketch.tiles:
            sketched = self.sketch.write(layer, self.store.tile_begin(min(sketched, past)), past, k, stored)
        progress = torch.tensor([end, recent_begin, sink_end, sketched], dtype=torch.int32)
        self.progress[layer].copy_(progress, non_blocking=True)
        self.lengths[layer] = end

    def catch_up(self, layer: int, length: int, dtype: torch.dtype, stored: Stored) -> None:
        """Goes on to `length` with no new rows, and sketches the tiles that are missing."""
        with streams.scope(self.device):
            self.reserve(layer, length, dtype)
            no_rows = self.ring.rows[layer][0, :0]
            self.write(layer, length, no_rows, no_rows, stored)
