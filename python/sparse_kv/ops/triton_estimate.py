# mypy: allow-untyped-defs
# ruff: noqa: ANN001, ANN202
# Triton gives annotations a meaning of its own, so kernels have only those.
"""ops/antidiagonal.py's `shares` on a GPU. The cells' scores never leave the registers."""

from collections.abc import Iterable

import torch
import triton
import triton.language as tl

from sparse_kv.ops import triton_tiles
from sparse_kv.ops.antidiagonal import by_residue
from sparse_kv.ops.pattern import BLOCK, block_span
from sparse_kv.ops.triton_tiles import LOG2_E, described, load_rows

# Tiles of keys per program, so that one's loads overlap the end of another.
TILES = 8


@triton.jit(do_not_specialize=["first_row", "first_column", "rows", "columns", "blocks"])
def _cells(
    q, k, q_tiles, k_tiles, lse, scale, first_row, first_column, rows, columns, blocks,
    GROUP: tl.constexpr, STRIDE: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, CELLS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """Writes log2 of the sum of exp2(score), per row of cells and key block, to `lse`: [q_heads, rows, blocks]."""
    # Programs that run together share their keys.
    kv_head, row0, start = tl.program_id(2), tl.program_id(0) // GROUP * ROWS, tl.program_id(1) * TILES * COLUMNS
    head, row = kv_head * GROUP + tl.program_id(0) % GROUP, row0 + tl.arange(0, ROWS)
    stop = tl.minimum(tl.minimum(start + TILES * COLUMNS, columns), first_row + row0 + ROWS - first_column)
    lse += (head.to(tl.int64) * rows + row[:, None]) * blocks + first_column // CELLS
    scores = tl.full((ROWS, COLUMNS), -float("inf"), tl.float32)
    for step in range(tl.cdiv(stop - start, COLUMNS) * STRIDE):
        column0, i = start + step // STRIDE * COLUMNS, step % STRIDE
        if q_tiles is None:
            own = ((STRIDE - 1 - i) * tl.num_programs(2) * GROUP + head).to(tl.int64) * rows * DIM
            queries = load_rows(q + own, row0, rows, DIM, DIM, ROWS, PADDED)
            own = (i * tl.num_programs(2) + kv_head).to(tl.int64) * columns * DIM
            keys = load_rows(k + own, column0, columns, DIM, DIM, COLUMNS, PADDED)
        else:
            queries = q_tiles.load([STRIDE - 1 - i, head, row0, 0]).reshape(ROWS, PADDED)
            keys = k_tiles.load([i, kv_head, column0, 0]).reshape(COLUMNS, PADDED)
        scores = tl.maximum(scores, tl.dot(queries, keys.T))
        if i == STRIDE - 1:
            column = first_column + column0 + tl.arange(0, COLUMNS)
            cells = tl.where(column[None, :] <= first_row + row[:, None], scores * scale, -1e30)
            cells = cells.reshape(ROWS, COLUMNS // CELLS, CELLS)
            peak = tl.max(cells, 2)
            sums = peak + tl.log2(tl.sum(tl.exp2(cells - peak[:, :, None]), 2))
            block = column0 // CELLS + tl.arange(0, COLUMNS // CELLS)
            tl.store(lse + block[None, :], sums, (row < rows)[:, None] & (block * CELLS < columns)[None, :])
            scores = tl.full((ROWS, COLUMNS), -float("inf"), tl.float32)


@triton.jit(do_not_specialize=["first_block", "blocks", "real_begin", "real_end"])
def _shares(lse, out, first_block, blocks, real_begin, real_end, CELLS: tl.constexpr, STEP: tl.constexpr):
    """Sums the real rows' softmax over the key blocks, for one head and block of queries."""
    own, place = first_block + tl.program_id(0), tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    cell = tl.arange(0, CELLS)
    lse += (place * CELLS + cell[:, None]) * blocks
    peak, total = tl.full((CELLS,), -1e30, tl.float32), tl.zeros((CELLS,), tl.float32)
    for first in range(0, own + 1, STEP):
        block = first + tl.arange(0, STEP)
        sums = tl.load(lse + block[None, :], block[None, :] <= own, -float("inf"))
        higher = tl.maximum(peak, tl.max(sums, 1))
        total, peak = total * tl.exp2(peak - higher) + tl.sum(tl.exp2(sums - higher[:, None]), 1), higher
    weight = tl.where((own * CELLS + cell >= real_begin) & (own * CELLS + cell < real_end), 1 / total, 0)
    for first in range(0, blocks, STEP):
        block = first + tl.arange(0, STEP)
        sums = tl.load(lse + block[None, :], block[None, :] <= own, -float("inf"))
        tl.store(
            out + place * blocks + block, tl.sum(tl.exp2(sums - peak[:, None]) * weight[:, None], 0), block < blocks
        )


def shares(q: torch.Tensor, position: int, keys: Iterable[torch.Tensor], stride: int, scale: float) -> torch.Tensor:
    span, cells, heads = block_span(position, len(q)), BLOCK // stride, q.shape[1]
    rows, first, tiles = len(span) * cells, 0, triton_tiles.for_estimate(q, cells)
    queries, padded = by_residue(q, position, stride), triton_tiles.padded(q.shape[2])
    lse = q.new_empty(heads, rows, span.stop, dtype=torch.float32)
    for piece in keys:
        k = by_residue(piece, 0, stride)
        _, kv_heads, columns, _ = k.shape
        grid = (
            triton.cdiv(rows, tiles["ROWS"]) * heads // kv_heads,
            triton.cdiv(columns, TILES * tiles["COLUMNS"]),
            kv_heads,
        )
        _cells[grid](
            queries, k,
            described(queries, [1, 1, tiles["ROWS"], padded]),
            described(k, [1, 1, tiles["COLUMNS"], padded]),
            lse, scale * LOG2_E, span.start * cells, first, rows, columns, span.stop,
            heads // kv_heads, stride, q.shape[2], padded, cells, TILES=TILES, **tiles,
        )  # fmt: skip
        first += columns
    out = lse.new_empty(heads, len(span), span.stop)
    real = position // stride, triton.cdiv(position + len(q), stride)
    _shares[len(span), heads](lse, out, span.start, span.stop, *real, cells, min(1024, 4096 // cells))
    return out
