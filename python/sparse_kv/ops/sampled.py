"""Prefill attention over an importance sample of the earlier keys.

A tile is TILE consecutive queries of one head. It attends each earlier key with a chance in proportion to the attention
that the key is expected to draw, and weighs it by the inverse of that chance. Heavy keys are thus certain and exact,
and the sample of the light ones stands for them all. Tensors are [tokens, heads, head_dim].
"""

import math
from typing import NamedTuple

import torch

from sparse_kv.core import native
from sparse_kv.core.native import cpu
from sparse_kv.ops import prefill
from sparse_kv.ops.history import Rows, RunningAttention
from sparse_kv.ops.prefill import TILE, AttentionParams, Estimate, Partial

# The queries that one mean and one outlier stand for.
POOL = 16
# The most keys that are sampled at a time. The GPU's lists have 15 bits for a place.
MAX_KEYS = 1 << 15
# The keys from which a chunk's covariance is taken.
COVARIANCE_KEYS = 1024
# A head is meant to have a squared error of about 1 / samples. It takes its samples once more for each MISS_UNIT times
# that in its misses. A weight counts for at most a half there, since it is relative to the attention so far.
MISS_UNIT, HEAVIEST_MISS = 40, 0.25


class QuerySketch(NamedTuple):
    """What stands for a chunk's queries in the estimate: each pool's mean, and the query that differs most from it.

    A mean hides a key that only one query wants. The outlier finds its own. Where many queries differ, as in a head
    that copies, the pool's spread raises the chance of every key, until the head is dense. A sample's
    error is least with chances that follow the root mean square of a key's weights, and for normal scores that is
    exp(mean + variance).
    """

    queries: torch.Tensor  # [2, pools, heads, head_dim]: the means, and the outliers
    boosts: torch.Tensor  # float32 [2, pools, heads]: what the spread adds to a score
    outliers: torch.Tensor  # [pools, 1, heads]: the place of each in its pool

    @classmethod
    def of(cls, q: torch.Tensor, k: torch.Tensor, scale: float) -> "QuerySketch":
        """Sketches queries. A query's difference from the mean counts by the variance of its scores on `k`."""
        keys = k[:: -(-len(k) // COVARIANCE_KEYS)].transpose(0, 1).float() * scale
        keys = keys - keys.mean(1, keepdim=True)
        covariance = (keys.mT @ keys / keys.shape[1]).to(q.dtype).repeat_interleave(q.shape[1] // k.shape[1], 0)
        pools = _pools(q)
        means = pools.mean(1, keepdim=True)
        differences = (pools - means).flatten(0, 1).transpose(0, 1)
        variances = (differences @ covariance).mul_(differences).sum(2, dtype=torch.float32).T.reshape(pools.shape[:3])
        outliers, spread = variances.argmax(1, keepdim=True), variances.mean(1)
        queries = torch.stack([means, pools.gather(1, outliers[..., None].expand(means.shape))])[:, :, 0]
        return cls(queries, torch.stack([spread, torch.zeros_like(spread)]), outliers)

    def normalizers(self, lse: torch.Tensor) -> torch.Tensor:
        """Turns the lse of each query into that of what stands for it: [2, pools, heads]."""
        pools = _pools(lse)
        return torch.stack([pools.mean(1), pools.gather(1, self.outliers)[:, 0]])


class SampledAttention(RunningAttention):
    """Attends its own rows causally, and a sample of the earlier ones, which must come in order.

    A key is certain from 1 / `samples` of a tile's attention so far. So are the sink, the keys just before the first
    tile, and all keys for the last `exact` queries. Where a head's outliers find heavy keys that its means miss, its
    other queries will have theirs too, so it takes more samples.
    """

    def __init__(
        self, q: torch.Tensor, own: Rows, position: int, params: AttentionParams, samples: int, exact: int
    ) -> None:
        super().__init__(q, own, position, params)
        out, lse = self.total
        self.total = out.to(torch.float32, memory_format=torch.contiguous_format), lse.contiguous()
        self._sketch, self._exact = QuerySketch.of(q, own[0], params.scale), exact
        self._queries = _by_tile(self._sketch.queries * params.scale)
        self._samples, self._whole = samples, samples * cpu.CERTAIN  # the chance that a weight of one would have
        self._boosts = self._sketch.boosts + math.log(self._whole * math.sqrt(POOL / TILE))
        self._misses = self._boosts.new_zeros(self._queries.shape[1:3])
        self._taken = q.new_zeros(self._queries.shape[1:3], dtype=torch.int32)  # keys, by head and tile

    def add(self, k: torch.Tensor, v: torch.Tensor, first: int) -> None:
        for done in range(0, len(k), MAX_KEYS):
            self._add_piece(k[done : done + MAX_KEYS], v[done : done + MAX_KEYS], first + done)

    def finish(self) -> torch.Tensor:
        tokens, heads, _ = self.q.shape
        taken = self._taken.sum() * TILE - self._taken[:, -1].sum() * (-tokens % TILE)
        self.left_out = self.position * tokens - taken.double() / heads
        return super().finish()

    def _add_piece(self, k: torch.Tensor, v: torch.Tensor, first: int) -> None:
        if k.is_cuda:
            from sparse_kv.ops.triton_sampled import add_sample, estimate
        else:
            add_sample, estimate = _add_sample, _estimate
        normalizers, sink = self._sketch.normalizers(self.total[1]), cpu.SINK_TOKENS - first
        if sink > 0:
            scores = prefill.scores(self._sketch.queries.flatten(0, 1), k[:sink], self.params)
            normalizers = normalizers.logaddexp(scores.logsumexp(2).T.reshape(normalizers.shape))
        chances, misses = estimate(
            self._queries, _by_tile(self._boosts - normalizers), k, HEAVIEST_MISS * self._whole**2
        )
        gains = self._misses.add_(misses, alpha=self._whole**-2).clamp_(max=1).mean(1) * (self._samples / MISS_UNIT) + 1
        if sink > 0:
            chances[:, :, :sink] = cpu.CERTAIN
        if (near := self.position - TILE - first) < len(k):
            chances[:, 0, max(0, near) :] = cpu.CERTAIN
        if self._exact:
            chances[:, max(0, len(self.q) - self._exact) // TILE :] = cpu.CERTAIN
        self.total, counts = add_sample(self.total, self.q, k, v, chances, gains, self.params)
        self._taken += counts


def working_bytes(heads: int, queries: int, keys: int) -> int:
    """Returns the GPU memory that the chances and the lists of one piece take."""
    return 6 * heads * -(-queries // TILE) * min(keys, MAX_KEYS)


def _pools(x: torch.Tensor) -> torch.Tensor:
    """Returns [pools, POOL, ...]. The last token is repeated to fill its tile."""
    if missing := -len(x) % TILE:
        x = torch.cat([x, x[-1:].expand(missing, *x.shape[1:])])
    return x.unflatten(0, (-1, POOL))


def _by_tile(x: torch.Tensor) -> torch.Tensor:
    """Turns [2, pools, heads, ...] into [a tile's terms, heads, tiles, ...]."""
    return x.unflatten(1, (-1, TILE // POOL)).movedim(1, 3).flatten(0, 1).contiguous()


def _estimate(queries: torch.Tensor, offsets: torch.Tensor, k: torch.Tensor, heaviest: float) -> Estimate:
    """A chance is the norm over a tile's terms of exp(score + offset). No key adds more than `heaviest` to a miss."""
    (terms, heads, tiles, dim), k = queries.shape, k.float().contiguous()
    rows = torch.nn.functional.pad(queries.float().movedim(0, 2).reshape(-1, dim), (0, 0, 0, cpu.PANEL_ROWS))
    offsets = offsets.float().movedim(0, 2).contiguous()
    chances = k.new_empty(heads, tiles, len(k), dtype=torch.int16)
    misses, sizes = k.new_empty(heads, tiles, -(-len(k) // cpu.MISS_KEYS)), (heads, tiles, terms, dim)
    given = rows.data_ptr(), offsets.data_ptr(), *sizes, native.describe_floats(k), heaviest
    native.launch("estimate_chances", k, *given, chances.data_ptr(), misses.data_ptr())
    return Estimate(chances, misses.sum(2))


def _add_sample(
    total: Partial,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    chances: torch.Tensor,
    gains: torch.Tensor,
    params: AttentionParams,
) -> tuple[Partial, torch.Tensor]:
    """Merges in the attention over each tile's sample, whose chances are multiplied by its head's gain.

    Also returns the samples' sizes, [heads, tiles].
    """
    counts = chances.new_empty(chances.shape[:2], dtype=torch.int32)
    sample = chances.data_ptr(), gains.data_ptr(), counts.data_ptr(), TILE
    return prefill.merge(total, prefill.natively(q.float(), k.float(), v.float(), len(k), params, sample)), counts
