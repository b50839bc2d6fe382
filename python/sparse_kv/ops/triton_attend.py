# mypy: allow-untyped-defs
# ruff: noqa: ANN001, ANN201, ANN202
# Triton gives annotations a meaning of its own, so kernels have only those.
"""ops/block_sparse.py's `attend` on a GPU: an online softmax over a list of key blocks, and then over columns."""

from collections.abc import Iterable

import torch
import triton
import triton.language as tl

from sparse_kv.ops import triton_tiles
from sparse_kv.ops.history import Rows
from sparse_kv.ops.pattern import BLOCK, Pattern
from sparse_kv.ops.prefill import AttentionParams, finish
from sparse_kv.ops.triton_tiles import LOG2_E, described, load_rows

# Blocks of queries per launch, which bounds the lists.
SLAB = 256


@triton.jit(do_not_specialize=["head_stride", "row_stride", "width"])
def _list(chosen, lists, head_stride, row_stride, width, STEP: tl.constexpr):
    """Turns a row of flags into a count, followed by the places of those set."""
    row, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    chosen += head * head_stride + row * row_stride
    lists += (head * tl.num_programs(0) + row) * (width + 1)
    count = 0
    for first in range(0, width, STEP):
        place = first + tl.arange(0, STEP)
        flags = tl.load(chosen + place, place < width, 0).to(tl.int32)
        tl.store(lists + count + tl.cumsum(flags, 0), place, flags != 0)
        count += tl.sum(flags, 0)
    tl.store(lists, count)


@triton.jit
def _tile(x, tiles, token, count, KV_HEADS: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr, PADDED: tl.constexpr):
    if tiles is None:
        return load_rows(x + tl.program_id(1) * DIM, token, count, KV_HEADS * DIM, DIM, KEYS, PADDED)
    else:
        return tiles.load([token, tl.program_id(1), 0]).reshape(KEYS, PADDED)


@triton.jit
def update(q, k, v, visible, bias, state, scale, SOFTCAP: tl.constexpr):
    """Adds keys to an online softmax. `bias` is the log2 of their weights."""
    weighted, peak, total = state
    scores = tl.dot(q, k.T)
    if SOFTCAP > 0:  # tanh(x) = 2 / (1 + exp(-2x)) - 1
        scores = (2 / (1 + tl.exp2(scores * (-2 * scale / SOFTCAP))) - 1) * (SOFTCAP * 1.4426950408889634 / scale)
    if bias is not None:
        scores, scale = scores * scale + bias, 1.0
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    higher = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, shrink = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
    total = total * shrink + tl.sum(weights, 1)
    return tl.dot(weights.to(v.dtype), v, weighted * shrink[:, None]), higher, total


@triton.jit(
    do_not_specialize=[
        "position",
        "tokens",
        "first",
        "begin",
        "end",
        "width",
        "head_stride",
        "row_stride",
        "column_count",
        "last",
    ]
)
def _attend(
    q, k, v, k_tiles, v_tiles, out, partial, lse, lists, chosen, columns, column_ranges,
    scale, position, tokens, first, begin, end, width, head_stride, row_stride, column_count, last,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Attends some queries of one head over the keys [begin, end). `partial` and `lse` carry on between pieces."""
    # Programs that run together share a KV head, and those with the most keys go first.
    kv_head, tiles = tl.program_id(1), tl.num_programs(0) // GROUP
    head, tile = kv_head * GROUP + tl.program_id(0) % GROUP, tiles - 1 - tl.program_id(0) // GROUP
    row, rows = tile // (BLOCK // QUERIES), tiles // (BLOCK // QUERIES)
    start = (first + row) * BLOCK
    at = first * BLOCK + tile * QUERIES + tl.arange(0, QUERIES)
    channel, key = tl.arange(0, PADDED), tl.arange(0, KEYS)
    real = (at >= position) & (at < position + tokens)
    own = (at - position).to(tl.int64) * HEADS + head
    places, inside = own[:, None] * DIM + channel[None, :], real[:, None] & (channel < DIM)[None, :]
    queries = tl.load(q + places, inside, 0)
    weighted = tl.zeros((QUERIES, PADDED), tl.float32)
    peak, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    if begin > 0:
        weighted, before = tl.load(partial + places, inside, 0), tl.load(lse + own, real, 0)
        peak, total = tl.maximum(before, -1e30), (before > -1e30).to(tl.float32)
    state = weighted, peak, total

    lists += (head.to(tl.int64) * rows + row) * (width + 1)
    for i in range(tl.load(lists) * (BLOCK // KEYS)):
        token = tl.load(lists + 1 + i // (BLOCK // KEYS)) * BLOCK + i % (BLOCK // KEYS) * KEYS
        keys = _tile(k, k_tiles, token, end - begin, HEADS // GROUP, DIM, KEYS, PADDED)
        values = _tile(v, v_tiles, token, end - begin, HEADS // GROUP, DIM, KEYS, PADDED)
        state = update(queries, keys, values, None, None, state, scale, SOFTCAP)

    if columns is not None:
        chosen += head.to(tl.int64) * head_stride + row * row_stride
        ranges = column_ranges + head * (rows + 1)
        stop = tl.load(ranges + 1 + row)
        for i in tl.range(tl.load(ranges), stop, KEYS // 2, num_stages=2):
            some = i + tl.arange(0, KEYS // 2)
            column = tl.load(columns + head.to(tl.int64) * column_count + some, some < stop, begin) - begin
            fresh = (some < stop) & (tl.load(chosen + column // BLOCK) == 0)
            gathered = (column[:, None] * (HEADS // GROUP) + kv_head) * DIM + channel[None, :]
            wanted = (some < stop)[:, None] & (channel < DIM)[None, :]
            column_keys, column_values = tl.load(k + gathered, wanted, 0), tl.load(v + gathered, wanted, 0)
            state = update(queries, column_keys, column_values, fresh[None, :], None, state, scale, SOFTCAP)

    if (start >= begin) & (start < end):
        for token in tl.range(start, start + BLOCK, KEYS, num_stages=1):
            keys = _tile(k, k_tiles, token - begin, end - begin, HEADS // GROUP, DIM, KEYS, PADDED)
            values = _tile(v, v_tiles, token - begin, end - begin, HEADS // GROUP, DIM, KEYS, PADDED)
            state = update(queries, keys, values, token + key[None, :] <= at[:, None], None, state, scale, SOFTCAP)

    weighted, peak, total = state
    weighted *= (1 / tl.maximum(total, 1e-30))[:, None]
    if last:
        tl.store(out + places, weighted.to(out.dtype.element_ty), inside)
    else:
        tl.store(partial + places, weighted, inside)
        tl.store(lse + own, tl.where(total > 0, peak + tl.log2(tl.maximum(total, 1e-30)), -1e30), real)


def attend(q: torch.Tensor, pattern: Pattern, pieces: Iterable[Rows], params: AttentionParams) -> torch.Tensor:
    q, (tokens, heads, dim) = q.contiguous(), q.shape
    out, padded, tiles = torch.empty_like(q), triton_tiles.padded(dim), triton_tiles.for_attention(q)
    partial = lse = q.new_empty(1, dtype=torch.float32)
    begin, length, flags = 0, pattern.position + tokens, pattern.blocks.contiguous().view(torch.uint8)
    for piece in pieces:
        k, v = (x.contiguous() for x in piece)
        end, group = begin + len(k), heads // k.shape[1]
        last = end == length and params.sinks is None
        if begin == 0 and not last:
            partial, lse = lse.new_empty(q.shape), lse.new_empty(tokens, heads)
        descriptors = [described(x, [tiles["KEYS"], 1, padded]) for x in (k, v)]
        for done in range(0, len(pattern.span), SLAB):
            chosen = flags[:, done : done + SLAB, begin // BLOCK : triton.cdiv(end, BLOCK)]
            (_, rows, width), first = chosen.shape, pattern.span.start + done
            lists = q.new_empty(heads, rows, width + 1, dtype=torch.int32)
            _list[rows, heads](chosen, lists, *chosen.stride()[:2], width, 512)
            ranges = None
            if pattern.columns is not None:  # per head: the piece's first column, then each query block's end
                edges = (torch.arange(first - 1, first + rows, device=q.device) * BLOCK).clamp_(begin, end)
                edges[:1].fill_(begin)
                ranges = torch.searchsorted(pattern.columns, edges.repeat(heads, 1), out_int32=True)
            _attend[rows * BLOCK // tiles["QUERIES"] * group, k.shape[1]](
                q, k, v, *descriptors, out, partial, lse, lists, chosen, pattern.columns, ranges,
                params.scale * LOG2_E, pattern.position, tokens, first, begin, end, width, *chosen.stride()[:2],
                0 if pattern.columns is None else pattern.columns.shape[1], int(last),
                heads, group, dim, padded, params.softcap, BLOCK, **tiles,
            )  # fmt: skip
        begin = end
    return out if params.sinks is None else finish((partial, lse / LOG2_E), params).to(q.dtype)
