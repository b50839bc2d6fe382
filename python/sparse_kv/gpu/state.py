"""What one sequence keeps on a GPU: its sink, its latest rows, its sketch and its hot rows."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Mapping

import torch

from sparse_kv.core import native
from sparse_kv.core.native import cpu
from sparse_kv.core.options import BY_LENGTH, MAX_CANDIDATES, CacheOptions, SelectionParams
from sparse_kv.core.store import BlockStore, NativeBatch
from sparse_kv.gpu import streams
from sparse_kv.gpu.hot_budget import HEADROOM as HOT_HEADROOM
from sparse_kv.gpu.hot_budget import HotBudget
from sparse_kv.gpu.transfer import Transfer, describe

MAX_RECENT_ROWS = 8192
# Room in the sketch for tokens that graphs generate with no call on the host.
HEADROOM = 16384
# A sketch this large gets fresh memory. Cut from a freed activation, it would keep the rest of that from reuse.
LARGE_SKETCH_BYTES = 96 << 20
# Enough to keep the candidates of the last several steps. The cap lets a million tokens fit in 24 GB with an 8B model.
HOT_PER_CANDIDATE, MAX_HOT_ROWS = 3, 24576
SPARSE_FROM = 1025  # tokens, at the default budget


def recent_rows(options: CacheOptions) -> int:
    """Returns the size of the ring of latest rows: the window and an unfinished block. The CPU attends any more."""
    return min(MAX_RECENT_ROWS, (options.local_windows_len or 64) + options.block_size)


def _range(options: CacheOptions, length: int) -> cpu.AttendRange:
    return cpu.attend_range(options.selection(options.dense_layer_num), options.block_size, 1, length)


def candidates(options: CacheOptions, length: int) -> int:
    """Returns the candidates that a ranking needs room for: the nominated tokens, and the unfinished tile's."""
    length = min(length, options.max_seq_len)
    wanted = min(MAX_CANDIDATES, length, _range(options, length).candidates + 2 * cpu.TILE)
    return -(-wanted // 4) * 4 if options.scans_all else 0


def extend_candidates(options: CacheOptions, length: int, tokens: int, sliding: int) -> int:
    """Returns the most rows that a ranking fetches at an extend step: the chosen ones, and any of the window."""
    length = min(length, options.max_seq_len)
    chosen = min(MAX_CANDIDATES, options.extend_range(length, tokens).tokens)
    wanted = min(length, max(sliding, chosen + (options.local_windows_len or 64)) + 2 * cpu.TILE)
    return -(-wanted // 4) * 4


def hot_rows(store: BlockStore, length: int) -> int:
    """Returns a KV head's usual number of hot rows. At any budget and format, their bytes are at most the default's.

    The sample's extra places are the same at each step, so they are not counted among the candidates that change.
    """
    usual = cpu.attend_range(SelectionParams(budget=BY_LENGTH, sampled=True), cpu.TILE, 1, max(length, SPARSE_FROM))
    by_default, own = (x.candidates - x.extra for x in (usual, _range(store.options, length)))
    max_bytes = min(MAX_HOT_ROWS, HOT_PER_CANDIDATE * by_default) * store.shape.head_dim * 17 // 8
    wanted = min(length, HOT_PER_CANDIDATE * own) if store.options.scans_every_step else 0
    rows = min(wanted, max_bytes // native.cuda().hot_row_bytes(store.layout))
    return rows // HOT_PER_CANDIDATE if store.options.low_memory else rows


def sketch_tiles(store: BlockStore, length: int) -> int:
    return store.tile_index(min(store.options.max_seq_len, length + max(2 * HEADROOM, length // 32))) + 1


def state_bytes(store: BlockStore, dtype: torch.dtype, length: int) -> int:
    """Returns the GPU memory that a sequence of this length takes, in all layers."""
    ring = 2 * (cpu.SINK_TOKENS + recent_rows(store.options)) * store.shape.head_dim * dtype.itemsize
    sketch = sketch_tiles(store, length) * cpu.sketch_bytes(store.layout) * store.options.scans_all
    hot = hot_rows(store, length) * (8 + native.cuda().hot_row_bytes(store.layout))
    return store.shape.layers * store.shape.kv_heads * (ring + sketch + hot)


class GpuSequenceState:
    """One sequence's buffers on one GPU, for the layers that run there."""

    def __init__(self, store: BlockStore, device: torch.device, budget: HotBudget | None = None) -> None:
        self._store, self.device, self._budget = store, device, budget
        # Per layer, csrc/cuda/sequence_state.h's Progress. Every field is a position, so a rewind clamps them all.
        self.progress = torch.zeros(store.shape.layers, 4, dtype=torch.int32, device=device)
        self.rows: dict[int, torch.Tensor] = {}  # [2, sink + recent, kv_heads, head_dim]
        self.sketches: dict[int, torch.Tensor] = {}  # bytes [tiles, kv_heads, tile]
        self._hot: dict[int, tuple[int, torch.Tensor]] = {}  # how many sets, and their buffer
        self.lengths = [0] * store.shape.layers  # bounds, since a step's length may be known only on the GPU
        self.slots: dict[int, tuple[int, ...]] = {}  # csrc/cuda/sequence_state.h's GraphSlot
        self._provided: dict[int, int] = {}  # the length at which to reserve again
        self._extra_rows = 0  # hot rows that the budget allows beyond the usual number
        self._preloaded: dict[int, int] = {}  # by layer with extra rows: the blocks that have been made hot
        self.to_preload: set[int] = set()  # the layers that may have been written or emptied since
        self._block_places: list[int] = []  # of the first blocks, among the engine's
        self._block_table = torch.empty(0)
        self._blocks: dict[int, tuple[int, ...]] = {}  # by layer, the slot's fields for those

    def clone(self) -> "GpuSequenceState":
        """A copy without hot rows. It gets only the usual number, since beam search makes copies at every step."""
        other = copy.copy(self)
        other._budget, other._extra_rows, other._preloaded, other.to_preload = None, 0, {}, set()
        other._block_places, other._block_table, other._blocks = [], torch.empty(0), {}
        other.lengths, other.slots, other._provided, other._hot = list(self.lengths), {}, {}, {}
        with streams.scope(self.device):
            other.progress = self.progress.clone()
            other.rows = {layer: rows.clone() for layer, rows in self.rows.items()}
            other.sketches = {layer: sketch.clone() for layer, sketch in self.sketches.items()}
        return other

    def truncate(self, length: int, *, forget_hot: bool = False) -> None:
        """Rewinds to `length`. The next write or step drops the stale hot rows, provided that it starts there."""
        with streams.scope(self.device):
            self.progress.clamp_(max=length)
            for layer in self._hot if forget_hot or not length else ():
                self._forget_hot(layer, self._store.tile_begin(length))
        self.lengths = [min(own, length) for own in self.lengths]
        self._preloaded = {
            layer: min(own, length // self._store.options.block_size) for layer, own in self._preloaded.items()
        }

    def bytes(self) -> int:
        return sum(
            x.nbytes for x in (*self.rows.values(), *self.sketches.values(), *(hot for _, hot in self._hot.values()))
        )

    def ring_slots(self, begin: int, end: int) -> torch.Tensor:
        """Returns the places in `rows` of these recent positions."""
        return torch.arange(begin, end, device=self.device) % recent_rows(self._store.options) + cpu.SINK_TOKENS

    def has_room(self, layer: int, dtype: torch.dtype) -> bool:
        return self.lengths[layer] <= self._provided.get(layer, -1) and self.rows[layer].dtype == dtype

    def has_room_in_all(self) -> bool:
        return max(self.lengths) <= min(self._provided.values(), default=-1)

    def reserve(self, layer: int, length: int, dtype: torch.dtype, *, prefill: bool = False) -> None:
        """Makes room for a sequence of this length. Addresses may change.

        A `prefill` leaves spare memory for `preload` to take, since growing with every chunk would fragment it.
        """
        store = self._store
        if layer not in self.rows:
            size = (2, cpu.SINK_TOKENS + recent_rows(store.options), store.shape.kv_heads, store.shape.head_dim)
            self.rows[layer] = torch.empty(size, dtype=dtype, device=self.device)
        if self.rows[layer].dtype != dtype:
            raise TypeError(f"the keys have dtype {dtype}, and this layer's earlier ones had {self.rows[layer].dtype}")
        old, limit = self.sketches.get(layer), store.options.max_seq_len
        if store.options.scans_all and (old is None or len(old) <= store.tile_index(min(limit, length + HEADROOM))):
            size3 = (sketch_tiles(store, length), store.shape.kv_heads, cpu.sketch_bytes(store.layout))
            if math.prod(size3) >= LARGE_SKETCH_BYTES:
                torch.cuda.empty_cache()
            self.sketches[layer] = torch.empty(size3, dtype=torch.uint8, device=self.device)
            if old is not None:
                self.sketches[layer][: len(old)] = old
        if self._budget is not None:
            self._budget.update(self, length, dtype)
        if frees_hot_rows := prefill and store.options.low_memory:
            self.free_hot_rows()
        sets = 0 if frees_hot_rows else self._reserve_hot(layer, length, 0 if prefill else self._extra_rows)
        sketch = self.sketches.get(layer, torch.empty(0))
        kept = (self.progress[layer].data_ptr(), self.rows[layer].data_ptr(), sketch.data_ptr(), len(sketch))
        self.slots[layer] = (
            *kept,
            self._hot[layer][1].data_ptr() if sets else 0,
            sets,
            *self._blocks.get(layer, (0, 0, 0)),
        )
        self._provided[layer] = length + min(HEADROOM // 16, max(cpu.TILE, length // 8))
        if frees_hot_rows:
            self._provided[layer] = -1
        elif prefill and self._budget is not None:
            self._provided[layer] = -1
            self.to_preload.add(layer)

    def free_hot_rows(self) -> None:
        """Frees the hot rows, for a prompt's activations. The next decode step starts with none."""
        for layer in list(self._hot):
            self._drop_hot(layer)
            self._provided[layer] = -1

    def _reserve_hot(self, layer: int, length: int, extra_rows: int) -> int:
        """Grows a layer's hot-row cache, and returns its number of sets.

        Growing empties it, so a shortfall of up to 10% is tolerated.
        """
        cuda, held = native.cuda(), self._hot[layer][0] if layer in self._hot else 0
        usual = hot_rows(self._store, length)
        extra = min(int(0.95 * extra_rows), int(HOT_HEADROOM * length) - usual) if usual else 0
        sets = (usual + extra) // cuda.HOT_WAYS
        if 0.9 * sets <= held:
            return held
        self._drop_hot(layer)
        if extra > usual // 8 or usual + extra > length:
            self._preloaded[layer] = 0
            self.to_preload.add(layer)
        places = self._store.shape.kv_heads * sets * cuda.HOT_WAYS
        words = cuda.HOT_HEADER + places * (2 + cuda.hot_row_bytes(self._store.layout) // 4)
        self._hot[layer] = (sets, torch.zeros(words, dtype=torch.int32, device=self.device))
        return sets

    def _drop_hot(self, layer: int) -> None:
        for by_layer in (self._hot, self._preloaded):
            by_layer.pop(layer, None)

    def limit_extra_rows(self, count: int) -> None:
        """Sets how many more hot rows it may have. If it has more than that, its next step starts with none."""
        self._extra_rows, ways = count, native.cuda().HOT_WAYS
        most = count + hot_rows(self._store, max(self.lengths))
        excess = [layer for layer in self._preloaded if self._hot[layer][0] * ways > most]
        for layer in excess:
            self._drop_hot(layer)
            self._provided[layer] = -1
        if excess:
            torch.cuda.empty_cache()  # or smaller buffers would split these, and keep them from ever being reused

    def preload(self, layer: int, transfer: Transfer, row: NativeBatch, length: int) -> None:
        """Fills a layer's hot rows with the latest whole blocks that they lack, as far as there is room."""
        if not self.has_room(layer, self.rows[layer].dtype):
            self.reserve(layer, self.lengths[layer], self.rows[layer].dtype)
        self.to_preload.discard(layer)
        if layer not in self._preloaded:
            return
        cuda, size, (sets, words) = native.cuda(), self._store.options.block_size, self._hot[layer]
        last = transfer.final_blocks(length)
        first, stream = (
            max(self._preloaded[layer], last - sets * cuda.HOT_WAYS // size),
            torch.cuda.current_stream(self.device),
        )
        for begin, count, image in transfer.images(row, layer, first, last):
            cuda.preload_blocks(
                stream.cuda_stream, self._store.layout, image, count, begin * size, length, words.data_ptr(), sets
            )
        self._preloaded[layer] = last

    def use_blocks(self, places: list[int], rows: Mapping[int, torch.Tensor]) -> None:
        """Says at which places dense steps find the first blocks, in each layer's [2, tokens, heads, head_dim]."""
        if places == self._block_places:
            return
        with streams.scope(self.device):
            if not self._blocks:
                most = self._store.options.max_seq_len // self._store.options.block_size
                self._block_table = torch.zeros(1 + most, dtype=torch.int32, device=self.device)
                self._blocks = {
                    layer: tuple(x.data_ptr() for x in (self._block_table, *own)) for layer, own in rows.items()
                }
                self._provided = {}
            self._block_table[: 1 + len(places)] = torch.tensor([len(places), *places], dtype=torch.int32, device="cpu")
        self._block_places = places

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
        """Adds a chunk to the ring and the sketch. `stored` gives the host's rows, for tiles that began earlier."""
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
        if layer in self._preloaded:
            self._preloaded[layer] = min(self._preloaded[layer], past // self._store.options.block_size)
            self.to_preload.add(layer)
        if layer in self.sketches:
            sketched = self._sketch(layer, self._store.tile_begin(min(sketched, past)), past, k, stored)
        progress = torch.tensor([end, recent_begin, sink_end, sketched], dtype=torch.int32)
        self.progress[layer].copy_(progress, non_blocking=True)
        self.lengths[layer] = end

    def catch_up(
        self, layer: int, length: int, dtype: torch.dtype, stored: Callable[[int, int], Iterable[torch.Tensor]]
    ) -> None:
        """Goes on to `length` with no new rows, and sketches the tiles that are missing."""
        with streams.scope(self.device):
            self.reserve(layer, length, dtype)
            no_rows = self.rows[layer][0, :0]
            self.write(layer, length, no_rows, no_rows, stored)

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
