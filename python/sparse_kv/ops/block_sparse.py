"""Attention under a pattern. Only the keys that it names are multiplied."""

import functools
import importlib.util
from collections.abc import Iterable

import torch

from sparse_kv.ops import prefill
from sparse_kv.ops.history import Rows
from sparse_kv.ops.pattern import BLOCK, Pattern
from sparse_kv.ops.prefill import AttentionParams, Partial


def triton_runs(q: torch.Tensor) -> bool:
    fits = q.shape[2] % 8 == 0 and q.shape[2] <= prefill.MAX_FLASH_DIM
    return q.is_cuda and q.dtype != torch.float32 and fits and _has_triton(q.device)


@functools.cache
def _has_triton(device: torch.device) -> bool:
    return importlib.util.find_spec("triton") is not None and torch.cuda.get_device_capability(device) >= (8, 0)


def attend(
    q: torch.Tensor, pattern: Pattern, pieces: Iterable[Rows], params: AttentionParams, kernel: bool
) -> torch.Tensor:
    """Attends under a pattern. `pieces` are all rows to the last query, cut between blocks. `kernel` allows Triton."""
    if kernel and triton_runs(q):
        from sparse_kv.ops import triton_attend

        return triton_attend.attend(q, pattern, pieces, params)
    out = q.new_zeros(q.shape, dtype=torch.float32)
    lse, begin = out.new_full(q.shape[:2], -torch.inf), 0
    over_earlier = _head_by_head if q.is_cpu and not params.softcap else _heads_together
    for k, v in pieces:
        end = begin + len(k)
        for block in (block for block in pattern.span if block * BLOCK >= begin):
            some, start = pattern.queries(block), block * BLOCK
            total = out[some], lse[some]
            if start > begin and (seen := pattern.earlier(block, begin, min(start, end))).any():
                total = prefill.merge(total, over_earlier(q[some], k, v, seen, params))
            if start < end:
                own = slice(start - begin, pattern.position + some.stop - begin)
                offset = pattern.position + some.start - start
                total = prefill.merge(total, prefill.attend(q[some], k[own], v[own], offset, params))
            out[some], lse[some] = total
        begin = end
    return prefill.finish((out, lse), params).to(q.dtype)


def _head_by_head(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, seen: torch.Tensor, params: AttentionParams
) -> Partial:
    """Attends one head at a time. Heads see very different counts, and on the CPU a call costs less than padding."""
    out, group = q.new_zeros(q.shape), q.shape[1] // k.shape[1]
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
    for head, places in enumerate(seen.nonzero()[:, 1].split(seen.sum(1).tolist())):
        if len(places):
            keys, values = (x[:, head // group].index_select(0, places)[None, None] for x in (k, v))
            out[:, head], lse[:, head] = prefill.aten._scaled_dot_product_flash_attention_for_cpu(
                q[None, None, :, head].contiguous(), keys, values, scale=params.scale
            )
    return out, lse


def _heads_together(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, seen: torch.Tensor, params: AttentionParams
) -> Partial:
    """Attends all heads at once. Each head's keys are gathered, and padded with a needed key to the longest list."""
    places = seen.sort(dim=1, descending=True, stable=True).indices[:, : int(seen.sum(1).max())]
    visible = seen.gather(1, places)
    places = places.where(visible, seen.any(0).byte().argmax()).T
    heads = torch.arange(q.shape[1], device=q.device) // (q.shape[1] // k.shape[1])
    return prefill.masked(q, k[places, heads], v[places, heads], visible[:, None], params)
