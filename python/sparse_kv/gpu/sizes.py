"""The sizes of a sequence's buffers on a GPU, and of its steps' working memory."""

import torch

from sparse_kv.core import native
from sparse_kv.core.native import cpu
from sparse_kv.core.options import BY_LENGTH, MAX_CANDIDATES, CacheOptions, SelectionParams
from sparse_kv.core.store import BlockStore

MAX_RECENT_ROWS = 8192
# Room in the sketch for tokens that graphs generate with no call on the host.
HEADROOM = 16384
# Enough to keep the candidates of the last several steps. The cap lets a million tokens fit in 24 GB with an 8B model.
HOT_PER_CANDIDATE, MAX_HOT_ROWS = 3, 24576
SPARSE_FROM = 1025  # tokens, at the default budget
# Each takes its own working memory, and the rows that they want between them still fit among the hot ones.
TOKENS_AT_ONCE = 4


def recent_rows(options: CacheOptions) -> int:
    """Returns the size of the ring of latest rows: the window and an unfinished block. The CPU attends any more."""
    return min(MAX_RECENT_ROWS, (options.local_windows_len or 64) + options.block_size)


def candidates(options: CacheOptions, length: int) -> int:
    """Returns the candidates that a ranking needs room for: the nominated tokens, and the unfinished tile's."""
    length = min(length, options.max_seq_len)
    wanted = min(MAX_CANDIDATES, length, options.attend_range(length, extend=True).candidates + 2 * cpu.TILE)
    return -(-wanted // 4) * 4 if options.scans_all else 0


def hot_rows(store: BlockStore, length: int) -> int:
    """Returns a KV head's usual number of hot rows. At any budget and format, their bytes are at most the default's.

    The sample's extra places are the same at each step, so they are not counted among the candidates that change.
    """
    usual = cpu.attend_range(SelectionParams(budget=BY_LENGTH, sampled=True), cpu.TILE, 1, max(length, SPARSE_FROM))
    by_default, own = (x.candidates - x.extra for x in (usual, store.options.attend_range(length)))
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
    return store.shape.layers * store.shape.kv_heads * (ring + sketch) + hot_bytes(store, length)


def hot_bytes(store: BlockStore, length: int) -> int:
    """Returns the part of that which its usual hot rows take."""
    row = 8 + native.cuda().hot_row_bytes(store.layout)
    return store.shape.layers * store.shape.kv_heads * hot_rows(store, length) * row


def tokens_at_once(options: CacheOptions) -> int:
    """Returns how many of one sequence's tokens select side by side. The ring must hold them beside the window."""
    return min(TOKENS_AT_ONCE, options.block_size) if options.scans_every_step else 1
