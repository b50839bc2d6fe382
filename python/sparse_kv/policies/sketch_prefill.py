"""SKETCH_PREFILL: each tile of queries attends a sample of the earlier tokens, drawn by a sketch of the queries."""

import math
from typing import ClassVar, Literal

import torch

from sparse_kv.core import checks
from sparse_kv.ops import block_sparse
from sparse_kv.ops.history import History, RunningAttention
from sparse_kv.ops.prefill import AttentionParams, Pairs
from sparse_kv.ops.sampled import SampledAttention
from sparse_kv.policies.base import built_in
from sparse_kv.policies.prefill import PrefillPolicy

# Queries are taken this many at a time, and attend each other densely.
SPANS = {"cpu": 1024, "cuda": 8192}
# The default number of samples, over the square root of the length.
SAMPLES_FACTOR = 24
# The last queries of a prompt, where its question usually is, attend everything.
EXACT_TOKENS = 128


@built_in
class SketchPrefillPolicy(PrefillPolicy):
    """Prefills over every key that may draw 1 / `samples` of the attention, and a sample of the others."""

    _min_lengths: ClassVar = {"cpu": 4096, "cuda": 32768}
    _reads_every_row = True

    def __init__(self, samples: int | Literal["auto"] = "auto", *, min_length: int | None = None) -> None:
        self.samples = samples if samples == "auto" else checks.integer("samples", samples, 1)
        super().__init__(min_length)

    def _attend(
        self, q: torch.Tensor, position: int, history: History, params: AttentionParams, size: int, last: bool
    ) -> tuple[torch.Tensor, Pairs]:
        end, span, parts = position + len(q), SPANS[q.device.type], list[RunningAttention]()
        runs = q.is_cpu or block_sparse.triton_runs(q)
        for at, some in zip(range(position, end, span), q.split(span), strict=True):
            stop, own = at + len(some), history.own(at, len(some))
            exact = max(0, stop - (end - EXACT_TOKENS)) if last else 0
            samples = round(SAMPLES_FACTOR * math.sqrt(stop)) if self.samples == "auto" else self.samples
            if at and runs and self._pays(some, at) and exact < len(some):
                parts.append(SampledAttention(some, own, at, params, samples, exact))
            else:
                parts.append(RunningAttention(some, own, at, params))
        return history.attend_together(parts, size), sum(part.left_out for part in parts)
