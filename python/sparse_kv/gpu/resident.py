"""What one sequence keeps on a GPU: its sink, its latest rows, its sketch and its hot rows."""

import copy
import itertools
from collections.abc import Callable, Iterable

import torch

from sparse_kv.core import native
from sparse_kv.core.native import cpu
from sparse_kv.core.store import Store
from sparse_kv.gpu import streams
from sparse_kv.gpu.transfer import describe

MOST_RECENT_ROWS = 8192
# Room in the sketch for tokens that graphs generate without the host hearing of them.
HEADROOM = 16384
# Per ranking. The CPU scans its own sketch for a budget that needs more.
MOST_CANDIDATES = 1 << 17
# Enough to keep the candidates of the last several steps. The cap lets a million tokens fit in 24 GB with an 8B model.
HOT_PER_CANDIDATE, MOST_HOT_ROWS = 3, 24576


def recent_rows(store: Store) -> int:
    """Enough for the window and an unfinished block. The CPU attends whatever does not fit."""
    return min(MOST_RECENT_ROWS, (store.options.local_windows_len or 64) + store.options.block_size)


def _nominated(store: Store, length: int) -> int:
    options = store.options
    tokens = cpu.extent(options.reach(options.dense_layer_num), options.block_size, 1, length)[2]
    return native.cuda().candidates_for(tokens)


def candidates(store: Store, length: int) -> int:
    """Room per ranking, for the nominated tokens and those of the open tile."""
    length = min(length, store.options.max_seq_len)
    wanted = min(MOST_CANDIDATES, length, _nominated(store, length) + 2 * cpu.TILE)
    return -(-wanted // 4) * 4 if store.options.scans_all else 0


def hot_rows(store: Store, length: int) -> int:
    """Per KV head. Whatever the budget and the format, they take no more room than the default's in Q8_0."""
    by_default = native.cuda().candidates_for(cpu.default_budget(1, length))
    most_bytes = min(MOST_HOT_ROWS, HOT_PER_CANDIDATE * by_default) * store.shape.head_dim * 17 // 8
    wanted = min(length, HOT_PER_CANDIDATE * _nominated(store, length)) if store.options.scans_afresh else 0
    return min(wanted, most_bytes // native.cuda().hot_row_bytes(store.layout))


class Resident:
    """Tensors exist only for the layers that run on this device."""

    def __init__(self, store: Store, device: torch.device) -> None:
        self._store, self._device = store, device
        # Per layer, csrc/cuda/resident.h's Progress. Every field is a position, so a rewind clamps them all.
        self.progress = torch.zeros(store.shape.layers, 4, dtype=torch.int32, device=device)
        self.rows: dict[int, torch.Tensor] = {}  # [2, sink + recent, kv_heads, head_dim]
        self.sketches: dict[int, torch.Tensor] = {}  # bytes [tiles, kv_heads, tile]
        self._hot: dict[int, tuple[int, torch.Tensor]] = {}  # how many sets, and their buffer
        self.lengths = [0] * store.shape.layers  # bounds, since a step's length may be known only on the GPU
        self.slots: dict[int, tuple[int, ...]] = {}  # csrc/cuda/resident.h's Slot
        self._provided: dict[int, int] = {}  # the length at which to reserve again

    def clone(self) -> "Resident":
        other = copy.copy(self)
        other.lengths, other.slots, other._provided, other._hot = list(self.lengths), {}, {}, {}
        with streams.scope(self._device):
            other.progress = self.progress.clone()
            other.rows = {layer: rows.clone() for layer, rows in self.rows.items()}
            other.sketches = {layer: sketch.clone() for layer, sketch in self.sketches.items()}
        return other

    def truncate(self, length: int) -> None:
        with streams.scope(self._device):
            self.progress.clamp_(max=length)
            for layer in self._hot if length == 0 else ():  # for a load; a write or a step sees to any other rewind
                self._forget_hot(layer, 0)
        self.lengths = [min(own, length) for own in self.lengths]

    def bytes(self) -> int:
        return sum(
            x.nbytes for x in (*self.rows.values(), *self.sketches.values(), *(hot for _, hot in self._hot.values()))
        )

    def ring_slots(self, begin: int, end: int) -> torch.Tensor:
        """Where `rows` keeps these recent positions."""
        return torch.arange(begin, end, device=self._device) % recent_rows(self._store) + cpu.SINK_TOKENS

    def has_room(self, layer: int, dtype: torch.dtype) -> bool:
        return self.lengths[layer] <= self._provided.get(layer, -1) and self.rows[layer].dtype == dtype

    def has_room_in_all(self) -> bool:
        return max(self.lengths) <= min(self._provided.values(), default=-1)

    def reserve(self, layer: int, length: int, dtype: torch.dtype) -> None:
        """Makes room for a sequence of this length. Addresses may change."""
        store = self._store
        if layer not in self.rows:
            size = (2, cpu.SINK_TOKENS + recent_rows(store), store.shape.kv_heads, store.shape.head_dim)
            self.rows[layer] = torch.empty(size, dtype=dtype, device=self._device)
        if self.rows[layer].dtype != dtype:
            raise TypeError(f"the keys have dtype {dtype}, and this layer's earlier ones had {self.rows[layer].dtype}")
        old, limit = self.sketches.get(layer), store.options.max_seq_len
        if store.options.scans_all and (old is None or len(old) <= store.tile_index(min(limit, length + HEADROOM))):
            tiles = store.tile_index(min(limit, length + max(2 * HEADROOM, length // 32))) + 1
            size3 = (tiles, store.shape.kv_heads, cpu.sketch_bytes(store.layout))
            self.sketches[layer] = torch.empty(size3, dtype=torch.uint8, device=self._device)
            if old is not None:
                self.sketches[layer][: len(old)] = old
        sets = self._reserve_hot(layer, length)
        sketch = self.sketches.get(layer, torch.empty(0))
        kept = (self.progress[layer].data_ptr(), self.rows[layer].data_ptr(), sketch.data_ptr(), len(sketch))
        self.slots[layer] = (*kept, self._hot[layer][1].data_ptr() if sets else 0, sets)
        self._provided[layer] = length + min(HEADROOM // 16, max(cpu.TILE, length // 8))

    def _reserve_hot(self, layer: int, length: int) -> int:
        """They start again from nothing when they have become a tenth too few."""
        cuda, held = native.cuda(), self._hot[layer][0] if layer in self._hot else 0
        sets = hot_rows(self._store, length) // cuda.HOT_WAYS
        if 0.9 * sets <= held:
            return held
        places = self._store.shape.kv_heads * sets * cuda.HOT_WAYS
        words = cuda.HOT_HEADER + places * (2 + cuda.hot_row_bytes(self._store.layout) // 4)
        self._hot[layer] = (sets, torch.zeros(words, dtype=torch.int32, device=self._device))
        return sets

    def _forget_hot(self, layer: int, begin: int) -> None:
        cuda, (sets, words) = native.cuda(), self._hot[layer]
        tags = words[cuda.HOT_HEADER :][: self._store.shape.kv_heads * sets * cuda.HOT_WAYS]
        tags.masked_fill_(tags > begin, 0)

    def write(
        self,
        layer: int,
        past: int,
        k: torch.Tensor,
        v: torch.Tensor,
        stored: Callable[[int, int], Iterable[torch.Tensor]],
    ) -> None:
        """Takes in a chunk. `stored` gives pieces of the host's rows, for tiles that began before it."""
        length, recent_begin, sink_end, sketched = self.progress[layer].tolist()
        rows, sink, end = self.rows[layer], cpu.SINK_TOKENS, past + len(k)
        recent = rows.shape[1] - sink
        slots = self.ring_slots(max(past, end - recent), end)
        for target, source in zip(rows, (k, v), strict=True):
            target[slots] = source[-len(slots) :]
            if past < sink:
                target[past : min(sink, end)] = source[: sink - past]
        recent_begin = max(past if past > length else min(recent_begin, past), end - recent)
        sink_end = min(end, sink) if past <= sink_end else sink_end
        if layer in self._hot:
            self._forget_hot(layer, self._store.tile_begin(past))
        if layer in self.sketches:
            sketched = self._sketch(layer, self._store.tile_begin(min(sketched, past)), past, k, stored)
        progress = torch.tensor([end, recent_begin, sink_end, sketched], dtype=torch.int32)
        self.progress[layer].copy_(progress, non_blocking=True)
        self.lengths[layer] = end

    def _sketch(
        self, layer: int, begin: int, past: int, k: torch.Tensor, stored: Callable[[int, int], Iterable[torch.Tensor]]
    ) -> int:
        """Sketches every full tile from `begin` on, and returns where they end."""
        store, left = self._store, k[:0]
        for piece in itertools.chain((rows[0] for rows in stored(begin, past)), [k]):
            keys = torch.cat([left, piece]) if len(left) else piece
            end = store.tile_begin(begin + len(keys))
            first, count = store.tile_index(begin), store.tile_index(end) - store.tile_index(begin)
            if count:
                stream = torch.cuda.current_stream(k.device).cuda_stream
                native.cuda().sketch_tiles(
                    stream, store.layout, describe(keys), first, count, self.sketches[layer].data_ptr()
                )
            left, begin = keys[end - begin :], end
        return begin
