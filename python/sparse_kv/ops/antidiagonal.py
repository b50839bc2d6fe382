"""XAttention's estimator (arXiv 2503.16428): a block's weight, from the antidiagonals of its stride x stride cells.

A cell's antidiagonal meets each of its queries and keys once, so the estimate costs 1 / stride of the scores. The
paper averages the scores along it, which hides a single strong key such as the sink. We sum their exponentials
instead, and let the largest term stand for the sum.
"""

import functools
from collections.abc import Iterable

import torch

from sparse_kv.ops.pattern import BLOCK, block_span
from sparse_kv.ops.prefill import PLAIN_SCORES


def by_residue(x: torch.Tensor, position: int, stride: int) -> torch.Tensor:
    """Regroups tokens as [stride, heads, cells, head_dim], padded to whole blocks with copies of the nearest token.

    Queries of zero would leave some keys unseen, and keys of zero could outscore the real ones.
    """
    span = block_span(position, len(x))
    if len(span) * BLOCK > len(x):
        x = x[(torch.arange(span.start * BLOCK, span.stop * BLOCK, device=x.device) - position).clamp_(0, len(x) - 1)]
    wide = x.is_contiguous() and x.data_ptr() % 16 == 0 and x.shape[2] * x.itemsize % 16 == 0
    words = x.view(torch.complex128) if wide else x  # a GPU copies 16 bytes about as fast as 2
    return words.unflatten(0, (-1, stride)).permute(1, 2, 0, 3).contiguous().view(x.dtype)


def shares(q: torch.Tensor, position: int, keys: Iterable[torch.Tensor], stride: int, scale: float) -> torch.Tensor:
    """Estimates each key block's attention, float32 [q_heads, query blocks, key blocks], by a softmax over cells.

    `keys` are all those up to the last query, cut between blocks.
    """
    span, cells, heads = block_span(position, len(q)), BLOCK // stride, q.shape[1]
    rows = torch.arange(span.start * cells, span.stop * cells, device=q.device)
    queries = by_residue(q.float() * scale, position, stride).flip(0)
    lse, part, first = [], max(1, PLAIN_SCORES // (heads * len(rows) * cells)) * BLOCK, 0
    for k in (by_residue(some.float(), 0, stride) for piece in keys for some in piece.split(part)):
        _, kv_heads, columns, dim = k.shape
        terms = (some.view(kv_heads, -1, dim) @ others.mT for some, others in zip(queries, k, strict=True))
        logits = functools.reduce(torch.Tensor.clamp_min_, terms).view(heads, len(rows), columns)
        if first + columns > span.start * cells:
            logits.masked_fill_(torch.arange(first, first + columns, device=q.device) > rows[:, None], -torch.inf)
        lse.append(logits.unflatten(2, (-1, cells)).logsumexp(-1))
        first += columns
    real = (rows >= position // stride) & (rows * stride < position + len(q))
    return torch.cat(lse, 2).softmax(-1).mul_(real[:, None]).unflatten(1, (-1, cells)).sum(2)


def fewest(shares: torch.Tensor, first: int, threshold: float, keep_sink: bool, keep_recent: bool) -> torch.Tensor:
    """Chooses the fewest earlier blocks that, with the blocks kept anyway, hold the threshold's share.

    The first query block is block `first` of the sequence.
    """
    blocks = torch.arange(shares.shape[2], device=shares.device)
    back = blocks[first : first + shares.shape[1], None] - blocks
    kept = (back <= int(keep_recent)) | (blocks < int(keep_sink))
    weights, order = shares.masked_fill(kept, 0).sort(dim=2, descending=True, stable=True)
    running = weights.cumsum(2)
    # A block is taken while it and those after it hold more than may be lost.
    taken = running[..., -1:] - running + weights > (1 - threshold) * shares.sum(2, keepdim=True)
    return torch.empty_like(taken).scatter_(2, order, taken).logical_or_(kept).logical_and_(back > 0)
