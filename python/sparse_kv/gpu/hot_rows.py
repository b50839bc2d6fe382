"""The rows that a GPU keeps because they were candidates lately, and the sharing of its spare memory for more."""

import weakref
from typing import Any

import torch

from sparse_kv.core import native
from sparse_kv.core.native import cpu
from sparse_kv.core.store import BlockStore, NativeBatch
from sparse_kv.gpu import partial
from sparse_kv.gpu.sizes import hot_rows, state_bytes
from sparse_kv.gpu.transfer import Copier, Runs, Transfer

# What "auto" leaves free, for a prefill's activations and for whatever else the process does.
MARGIN_BYTES, MARGIN_SHARE = 1e9, 0.05
# Growing the hot rows empties them, so a sequence that fits gets room to grow into.
HEADROOM = 1.25


class HotRows:
    """One sequence's hot rows, in a set-associative cache for each layer. csrc/cuda/sequence_state.h has its layout."""

    def __init__(self, store: BlockStore, device: torch.device) -> None:
        self._store, self._device, self._ways = store, device, native.cuda().HOT_WAYS
        self._set_words = store.shape.kv_heads * self._ways * (2 + native.cuda().hot_row_bytes(store.layout) // 4)
        self.words: dict[int, torch.Tensor] = {}
        self.extra = 0  # rows that the budget allows beyond the usual number
        self.preloaded: dict[int, int] = {}  # by layer with extra rows: the blocks that have been made hot
        self.to_preload: set[int] = set()  # the layers that may have been written or emptied since

    def sets(self, layer: int) -> int:
        return (len(self.words[layer]) - native.cuda().HOT_HEADER) // self._set_words if layer in self.words else 0

    def reserve(self, layer: int, length: int, *, with_extra: bool) -> None:
        """Grows a layer's cache for this length. Growing empties it, so a shortfall of up to 10% is tolerated."""
        usual = hot_rows(self._store, length)
        extra = min(int(0.95 * self.extra) if with_extra else 0, int(HEADROOM * length) - usual) if usual else 0
        sets = (usual + extra) // self._ways
        if 0.9 * sets <= self.sets(layer):
            return
        self.free(layer)
        if extra > usual // 8 or usual + extra > length:
            self.preloaded[layer] = 0
            self.to_preload.add(layer)
        size = native.cuda().HOT_HEADER + sets * self._set_words
        self.words[layer] = torch.zeros(size, dtype=torch.int32, device=self._device)

    def free(self, layer: int) -> None:
        self.words.pop(layer, None)
        self.preloaded.pop(layer, None)

    def excess(self, length: int) -> list[int]:
        """Returns the layers that hold more rows than a sequence of this length is allowed."""
        most = self.extra + hot_rows(self._store, length)
        return [layer for layer in self.preloaded if self.sets(layer) * self._ways > most]

    def rewind(self, layer: int, length: int, *, forget: bool) -> None:
        """Notes that the blocks from `length` on are not preloaded. `forget` also drops the rows from its tile on."""
        if forget and layer in self.words:
            count = self._store.shape.kv_heads * self.sets(layer) * self._ways
            tags = self.words[layer][native.cuda().HOT_HEADER :][:count]
            tags.masked_fill_(tags > self._store.tile_begin(length), 0)
        if layer in self.preloaded:
            self.preloaded[layer] = min(self.preloaded[layer], length // self._store.options.block_size)

    def may_hold(self, layer: int) -> bool:
        """Whether a layer's first blocks have been made hot. A step may have evicted a row since."""
        return 0 < self.preloaded.get(layer, 0) * self._store.options.block_size <= self.sets(layer) * self._ways

    def copier(self, layer: int, transfer: Transfer, end: int) -> Copier:
        """Returns a copier for the rows before `end`. Only the blocks that are not wholly hot cross the bus."""
        store, sets, address = self._store, self.sets(layer), self.words[layer].data_ptr()
        held, size = torch.ones(self.preloaded[layer], dtype=torch.bool, device=self._device), store.options.block_size
        main = torch.cuda.current_stream(self._device).cuda_stream
        native.cuda().find_hot_blocks(main, store.layout, address, sets, len(held), held.data_ptr())
        from_host = partial.chosen_blocks(transfer, store, [*(~held).tolist(), *[True] * (end // size - len(held))])

        def copier(stream: torch.cuda.Stream, first: int, runs: Runs, image: torch.Tensor) -> None:
            blocks = min(len(held) - first, sum(length for _, length in runs) // cpu.block_bytes(store.layout))
            if blocks > 0:
                where = address, sets, first * size, blocks, image.data_ptr()
                native.cuda().copy_hot_blocks(stream.cuda_stream, store.layout, *where)
            from_host(stream, first, runs, image)

        return copier

    def preload(self, layer: int, transfer: Transfer, row: NativeBatch, length: int) -> None:
        """Fills a layer's cache with the latest whole blocks that it lacks, as far as there is room."""
        self.to_preload.discard(layer)
        if layer not in self.preloaded:
            return
        size, sets, last = self._store.options.block_size, self.sets(layer), transfer.final_blocks(length)
        first = max(self.preloaded[layer], last - sets * self._ways // size)
        stream, address = torch.cuda.current_stream(self._device).cuda_stream, self.words[layer].data_ptr()
        for begin, count, image in transfer.images(row, layer, first, last):
            native.cuda().preload_blocks(stream, self._store.layout, image, count, begin * size, length, address, sets)
        self.preloaded[layer] = last


class HotBudget:
    """Gives each sequence a share of the spare bytes that is in proportion to its length, up to its whole cache."""

    def __init__(self, store: BlockStore, device: torch.device) -> None:
        limit = store.options.gpu_cache_gb
        self._limit = _spare_bytes(device) if isinstance(limit, str) else limit * 1e9
        self._row_bytes = store.shape.layers * store.shape.kv_heads * (8 + native.cuda().hot_row_bytes(store.layout))
        self._sizes = weakref.WeakKeyDictionary[Any, tuple[int, int]]()  # each state's length and usual bytes

    def update(self, state: Any, length: int, dtype: torch.dtype) -> None:
        """Sets every state's extra rows for one's new length. Others that hold more than theirs give them up."""
        if self._sizes.get(state, (-1,))[0] == length:
            return
        self._sizes[state] = (length, state_bytes(state.store, dtype, length))
        tokens, usual = map(sum, zip(*self._sizes.values(), strict=True))
        share = max(0.0, self._limit - usual) / self._row_bytes / max(1, tokens)
        for each, (own, _) in self._sizes.items():
            each.hot.extra = int(min(share, 2 * HEADROOM) * own)
            if excess := each.hot.excess(max(each.lengths)):
                each.free_hot_rows(excess)
                torch.cuda.empty_cache()  # or smaller buffers would split these, and keep them from ever being reused


def _spare_bytes(device: torch.device) -> float:
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    usable = min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    return usable - MARGIN_BYTES - MARGIN_SHARE * allowed
