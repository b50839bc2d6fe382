"""How much attention each token gets from a prompt's last queries, and the blocks preselected from that."""

from collections.abc import Callable, Iterable, Iterator

import torch

from sparse_kv.ops.prefill import PLAIN_SCORES, AttentionParams, band, scores

LAST_QUERIES = 128
BLOCKS_FROM_LAST_LAYER = 5


def importance(
    q: torch.Tensor, keys: Callable[[], Iterable[torch.Tensor]], length: int, params: AttentionParams
) -> torch.Tensor:
    """Sums the causal softmax attention of the last tokens' queries for each key: float32 [length, q_heads].

    `keys` gives the keys in consecutive pieces. It is called twice, so that only one piece is held at a time.
    """

    def logits() -> Iterator[torch.Tensor]:
        offset = length - len(q)
        for piece in keys():
            for k in piece.split(max(1, PLAIN_SCORES // (len(q) * q.shape[1]))):
                visible = band(len(q), len(k), offset, params.sliding, q.device)
                yield scores(q, k, params).masked_fill_(~visible, -torch.inf)
                offset -= len(k)

    lse = torch.stack([part.logsumexp(-1, keepdim=True) for part in logits()]).logsumexp(0)
    return torch.cat([part.sub_(lse).exp_().sum(1).T for part in logits()])


def preselect(totals: torch.Tensor, block_size: int, blocks: int, count: int) -> list[int]:
    """Returns the best `count` of the first `blocks` blocks, best first.

    A block scores its mean importance with a quarter block of each neighbour, so that a passage across a border
    lifts both sides.
    """
    running = torch.nn.functional.pad(totals.mean(1).double().cumsum(0), (1, 0))
    starts = torch.arange(blocks, device=totals.device) * block_size
    begin = (starts - block_size // 4).clamp(min=0)
    end = (starts + block_size + block_size // 4).clamp(max=len(totals))
    return ((running[end] - running[begin]) / (end - begin)).topk(min(count, blocks)).indices.tolist()


def join(own: list[int], last_layer: list[int]) -> list[int]:
    """Puts the last layer's best blocks into a layer's list, in place of the list's weakest."""
    best = last_layer[: min(BLOCKS_FROM_LAST_LAYER, len(own))]
    missing = [block for block in best if block not in own]
    weakest = [block for block in reversed(own) if block not in best][: len(missing)]
    return [block for block in own if block not in weakest] + missing


def received(q: torch.Tensor, k: torch.Tensor, visible: torch.Tensor, scale: float | None) -> torch.Tensor:
    """Sums each key's scores over the queries that see the key, [keys, q_heads]: softmax with a scale, else raw."""
    totals = q.new_zeros(len(k), q.shape[1], dtype=torch.float32)
    step = max(1, PLAIN_SCORES // (len(k) * q.shape[1]))
    for some, seen in zip(q.split(step), visible.split(step), strict=True):
        logits = scores(some, k, AttentionParams(scale or 1.0))
        if scale is not None:
            logits = logits.masked_fill_(~seen, -torch.inf).softmax(-1)
        totals += logits.masked_fill_(~seen, 0).sum(1).T
    return totals


def windowed(q: torch.Tensor, k: torch.Tensor, window: int) -> torch.Tensor:
    """Sums each key's raw scores. The queries belong to the last keys, and each sees the latest `window` keys."""
    totals = q.new_zeros(len(k), q.shape[1], dtype=torch.float32)
    for first in range(0, len(q) if window else 0, LAST_QUERIES):
        some = q[first : first + LAST_QUERIES]
        position = len(k) - len(q) + first
        begin, end = max(0, position - window + 1), position + len(some)
        totals[begin:end] += received(
            some, k[begin:end], band(len(some), end - begin, position - begin, window, q.device), None
        )
    return totals
