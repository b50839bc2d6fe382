# mypy: allow-untyped-defs
# ruff: noqa: ANN001, ANN202
# Triton gives annotations a meaning of its own, so kernels have only those.
"""ops/sampled.py's two steps on a GPU: estimating each key's chance, and attending the keys that are drawn."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from sparse_kv.core.native import cpu
from sparse_kv.ops import triton_tiles
from sparse_kv.ops.prefill import TILE, AttentionParams, Estimate, Partial
from sparse_kv.ops.triton_attend import update
from sparse_kv.ops.triton_tiles import LOG2_E, load_rows

# Rows of chances and lists are padded to a multiple of this, which every tile of keys divides.
ALIGNED = 128


@triton.jit
def _squares(
    queries, offsets, keys, first, rows, begin: tl.constexpr, end: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Sums the squares of some terms' estimates."""
    squares, row = tl.zeros((ROWS, KEYS), tl.float32), first + tl.arange(0, ROWS)
    for term in range(begin, end):
        base = (term * KV_HEADS + tl.program_id(2)) * rows
        scores = tl.dot(load_rows(queries + base * DIM, first, rows, DIM, DIM, ROWS, PADDED), keys.T)
        shifts = tl.load(offsets + base + row, row < rows, 0) * (2 * 1.4426950408889634)
        squares += tl.exp2(scores * (2 * 1.4426950408889634) + shifts[:, None])
    return squares


@triton.jit(do_not_specialize=["rows", "count"])
def _estimate(
    queries, offsets, k, chances, misses, heaviest, rows, count, width,
    KV_HEADS: tl.constexpr, TERMS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, CERTAIN: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Fills some chances of one KV head, whose query heads have `rows` tiles together."""
    first, token, head = tl.program_id(0) * ROWS, tl.program_id(1) * KEYS, tl.program_id(2)
    keys, row = load_rows(k + head * DIM, token, count, KV_HEADS * DIM, DIM, KEYS, PADDED), first + tl.arange(0, ROWS)
    squares = _squares(queries, offsets, keys, first, rows, 0, TERMS // 2, KV_HEADS, DIM, PADDED, ROWS, KEYS)
    means = tl.minimum(squares, CERTAIN * CERTAIN)
    squares = _squares(queries, offsets, keys, first, rows, TERMS // 2, TERMS, KV_HEADS, DIM, PADDED, ROWS, KEYS)
    own, place = (head * rows + row).to(tl.int64), token + tl.arange(0, KEYS)[None, :]
    missed = tl.where(place < count, tl.minimum(squares, heaviest) * (1 - tl.sqrt(means) * (1 / CERTAIN)), 0)
    tl.store(misses + own * (width // KEYS) + tl.program_id(1), tl.sum(missed, 1), row < rows)
    chance = tl.minimum(tl.sqrt(squares + means), CERTAIN)
    tl.store(chances + own[:, None] * width + place, chance.to(tl.int16), (row < rows)[:, None])


@triton.jit(do_not_specialize=["count"])
def _draw(
    chances, gains, lists, counts, count, width, CERTAIN: tl.constexpr, ALIGNED: tl.constexpr, STEP: tl.constexpr
):
    """Draws a tile's keys as csrc/model/prefill.h says. An entry is a float16, log2 of the weight, over the place."""
    row, gain = (
        (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64),
        tl.load(gains + tl.program_id(1)),
    )
    chances += row * width
    lists += row * width
    before = CERTAIN // 2
    for first in range(0, width, STEP):
        place = first + tl.arange(0, STEP)
        chance = tl.minimum(tl.load(chances + place, place < width, 0).to(tl.float32) * gain, CERTAIN)
        chance = tl.where(place < count, chance.to(tl.int32), 0)
        sums = (before + tl.cumsum(chance, 0)).to(tl.uint32)  # which divides by a shift
        weight = -libdevice.fast_log2f(chance.to(tl.float32) * (1 / CERTAIN))
        bits = weight.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
        tl.store(lists + (sums // CERTAIN).to(tl.int32) - 1, bits << 16 | place, (sums % CERTAIN).to(tl.int32) < chance)
        before += tl.sum(chance, 0)
    drawn = before // CERTAIN
    tl.store(counts + row, drawn)
    rest = drawn + tl.arange(0, ALIGNED)
    tl.store(lists + rest, -0x4000000, rest < width)  # the first key, with a weight of 2 ** -inf


@triton.jit(do_not_specialize=["tokens"])
def _attend(
    q, k, v, out, lse, lists, counts, scale, tokens, width,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, SOFTCAP: tl.constexpr,
    TILE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Adds a tile's keys to the attention so far of some of its queries."""
    head, first = tl.program_id(1), tl.program_id(0) * QUERIES
    row = (head * tl.cdiv(tokens, TILE) + first // TILE).to(tl.int64)
    at, channel = first + tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
    own, real = at.to(tl.int64) * HEADS + head, at < tokens
    places, inside = own[:, None] * DIM + channel, real[:, None] & (channel < DIM)
    queries, peak = tl.load(q + places, inside, 0), tl.load(lse + own, real, 0) * 1.4426950408889634
    state = tl.load(out + places, inside, 0), peak, tl.full((QUERIES,), 1, tl.float32)
    lists += row * width + tl.arange(0, KEYS)
    for i in range(tl.cdiv(tl.load(counts + row), KEYS)):
        entry = tl.load(lists + i * KEYS)
        gathered = ((entry & 0xFFFF)[:, None] * (HEADS // GROUP) + head // GROUP) * DIM + channel
        keys, values = tl.load(k + gathered, channel < DIM, 0), tl.load(v + gathered, channel < DIM, 0)
        bias = (entry >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        state = update(queries, keys, values, None, bias[None, :], state, scale, SOFTCAP)
    weighted, peak, total = state
    tl.store(out + places, weighted * (1 / total)[:, None], inside)
    tl.store(lse + own, (peak + tl.log2(total)) * 0.6931471805599453, real)


def estimate(queries: torch.Tensor, offsets: torch.Tensor, k: torch.Tensor, heaviest: float) -> Estimate:
    (terms, heads, tiles, dim), (count, kv_heads, _) = queries.shape, k.shape
    rows, width = heads // kv_heads * tiles, triton.cdiv(count, ALIGNED) * ALIGNED
    chances, keys = k.new_empty(heads, tiles, width, dtype=torch.int16), 128 if dim <= 128 else 32
    misses = offsets.new_empty(heads, tiles, width // keys)
    _estimate[triton.cdiv(rows, 64), width // keys, kv_heads](
        queries, offsets, k.contiguous(), chances, misses, float(heaviest), rows, count, width,
        kv_heads, terms, dim, triton_tiles.padded(dim), cpu.CERTAIN, 64, keys, num_warps=4, num_stages=2,
    )  # fmt: skip
    return Estimate(chances[:, :, :count], misses.sum(2))


def add_sample(
    total: Partial,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    chances: torch.Tensor,
    gains: torch.Tensor,
    params: AttentionParams,
) -> tuple[Partial, torch.Tensor]:
    (tokens, heads, dim), tiles, width = q.shape, chances.shape[1], triton.cdiv(len(k), ALIGNED) * ALIGNED
    lists, counts = q.new_empty(heads, tiles, width, dtype=torch.int32), q.new_empty(heads, tiles, dtype=torch.int32)
    _draw[tiles, heads](chances, gains, lists, counts, len(k), width, cpu.CERTAIN, ALIGNED, 512, num_warps=1)
    sizes = triton_tiles.for_attention(q)
    _attend[triton.cdiv(tokens, sizes["QUERIES"]), heads](
        q.contiguous(), k.contiguous(), v.contiguous(), *total, lists, counts, params.scale * LOG2_E, tokens, width,
        heads, heads // k.shape[1], dim, triton_tiles.padded(dim), params.softcap, TILE, **sizes,
    )  # fmt: skip
    return total, counts
