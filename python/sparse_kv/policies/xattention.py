"""XAttention: per head and block of queries, the fewest key blocks that hold a share of the estimated attention."""

from typing import ClassVar

import torch

from sparse_kv.core import checks
from sparse_kv.ops import antidiagonal, block_sparse
from sparse_kv.ops.history import History
from sparse_kv.ops.pattern import BLOCK, Pattern, block_span
from sparse_kv.ops.prefill import AttentionParams
from sparse_kv.policies.base import built_in
from sparse_kv.policies.prefill import PatternPolicy

# The estimate samples the scores and pools queries, so its softmax is softened. At 1, SmolLM2 loses answers.
TEMPERATURE = 2
# With no chunk_size, queries are estimated as many at a time as keep this many sums.
MAX_SUMS = 1 << 28
MAX_QUERIES = {"cpu": 1024, "cuda": 32768}  # the plain path estimates a whole rectangle, the future included


@built_in
class XAttentionPolicy(PatternPolicy):
    """Prefills over the fewest key blocks that hold `threshold` of the estimated attention. See docs/policies.md."""

    _min_lengths: ClassVar = {"cpu": 4096, "cuda": 16384}

    def __init__(
        self,
        stride: int = 8,
        threshold: float = 0.9,
        chunk_size: int | None = None,
        use_triton: bool = True,
        keep_sink: bool = False,
        keep_recent: bool = False,
        norm: float = 1.0,
        *,
        min_length: int | None = None,
        use_bsa: bool = True,
    ) -> None:
        self.stride = checks.integer("stride", stride, 1, BLOCK)
        if BLOCK % self.stride:
            raise ValueError(f"stride is {stride}, and needs a power of two, to divide the blocks of {BLOCK}")
        self.threshold = checks.number("threshold", threshold, 0, 1, above=True)
        self.chunk_size = None if chunk_size is None else checks.integer("chunk_size", chunk_size, BLOCK)
        self.use_triton = checks.flag("use_triton", use_triton)
        self.keep_sink, self.keep_recent = checks.flag("keep_sink", keep_sink), checks.flag("keep_recent", keep_recent)
        self.norm = checks.number("norm", norm, 0, 1e6, above=True)
        super().__init__(min_length, use_bsa)

    def _pattern(self, q: torch.Tensor, position: int, history: History, params: AttentionParams) -> Pattern | None:
        if self.threshold == 1:
            return None
        span, estimate = block_span(position, len(q)), antidiagonal.shares
        if self.use_triton and block_sparse.triton_runs(q):
            from sparse_kv.ops.triton_estimate import shares as estimate
        size = self.chunk_size or min(MAX_QUERIES[q.device.type], MAX_SUMS * self.stride // (q.shape[1] * span.stop))
        step, scale = max(1, size // BLOCK), params.scale / TEMPERATURE / self.norm
        blocks = q.new_zeros(q.shape[1], len(span), span.stop, dtype=torch.bool)
        for done in range(0, len(span), step):
            first = span.start + done
            begin, end = max(position, first * BLOCK), min(position + len(q), (first + step) * BLOCK)
            shares = estimate(q[begin - position : end - position], begin, history.keys(end), self.stride, scale)
            chosen = antidiagonal.fewest(shares, first, self.threshold, self.keep_sink, self.keep_recent)
            blocks[:, done : done + step, : chosen.shape[2]] = chosen
        return Pattern(position, len(q), blocks)
