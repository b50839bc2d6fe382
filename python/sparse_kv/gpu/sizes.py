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
MIN_PADDED_TOKENS = 16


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


def padded_tokens(count: int) -> int:
    """Rounds an extend step's tokens up to one of the few sizes that have buffers, and graphs."""
    return max(MIN_PADDED_TOKENS, 1 << (count - 1).bit_length())


def working_bytes(store: BlockStore, length: int) -> int:
    """Estimates the GPU memory that extend steps take, up to this length."""
    options, shape = store.options, store.shape
    if options.extend_tokens == 1 or not options.can_extend:
        return 0
    size = padded_tokens(options.extend_tokens)
    sizes = sketch_tiles(store, length), extend_candidates(options, length, size, 0)
    partial_results = 4 * 16 * size * shape.q_heads * shape.head_dim * 2  # in all the sizes together
    return int(native.cuda().scratch(store.layout, 1, shape.kv_heads, *sizes, True, 0, 0)[1]) + partial_results
