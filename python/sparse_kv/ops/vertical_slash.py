"""MInference's estimator (arXiv 2407.02490): the columns and diagonals that the last queries attend most."""

import torch

from sparse_kv.ops.pattern import BLOCK, Pattern, block_span
from sparse_kv.ops.prefill import band

LAST_QUERIES = 64
# Scores held at once.
MAX_SCORES = 1 << 27


def sums(q: torch.Tensor, k: torch.Tensor, scale: float, softcap: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Sums the last tokens' attention per key and per distance: each float32 [q_heads, keys].

    Distances that not all of the queries have count as nothing.
    """
    count, length, group = len(q), len(k), q.shape[1] // k.shape[1]
    columns, diagonals = q.new_zeros(2, q.shape[1], length, dtype=torch.float32)
    future, distances = ~band(count, count, 0, 0, q.device), length - count + 1
    step = group if group * count * length <= MAX_SCORES else 1
    for head in range(0, q.shape[1], step):
        some, keys = q[:, head : head + step].transpose(0, 1).flatten(0, 1), k[:, head // group].T
        if q.is_cuda and q.dtype != torch.float32:
            logits = torch.mm(some * scale, keys, out_dtype=torch.float32)
        else:
            logits = some.float() * scale @ keys.float()
        if softcap:
            logits.div_(softcap).tanh_().mul_(softcap)
        logits = logits.view(step, count, length)
        logits[:, :, -count:].masked_fill_(future, -torch.inf)
        weights = logits.softmax(-1)
        columns[head : head + step] = weights.sum(1)
        skewed = weights.as_strided((step, count, distances), (count * length, length + 1, 1))
        diagonals[head : head + step, :distances] = skewed.sum(1).flip(1)
    return columns, diagonals


def best(totals: torch.Tensor, count: int, first: int) -> torch.Tensor:
    """Returns the places of each head's `count` largest totals. The `first` places are always included."""
    totals[:, :first] = torch.inf
    return totals.topk(min(max(count, first), totals.shape[1]), sorted=False).indices


def pattern_of(columns: torch.Tensor, distances: torch.Tensor, position: int, tokens: int) -> Pattern:
    """Makes a pattern. A diagonal is widened to the one or two key blocks that it crosses in each block of queries."""
    span = block_span(position, tokens)
    crossed = distances.new_zeros(len(distances), span.stop + 1, dtype=torch.bool)
    crossed.scatter_(1, distances // BLOCK, True).scatter_(1, (distances + BLOCK - 1) // BLOCK, True)
    crossed[:, 0] = False
    blocks = torch.arange(span.stop, device=distances.device)
    return Pattern(
        position,
        tokens,
        crossed[:, (blocks[span.start :, None] - blocks).clamp_(min=0)],
        columns.sort().values if columns.numel() else None,
    )
