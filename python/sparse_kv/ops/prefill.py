"""Exact attention of many queries over one piece of the keys, with the log-sum-exp that lets pieces merge.

Tensors are [tokens, heads, head_dim]; an lse is float32 [tokens, heads].
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sparse_kv.core import native

aten = torch.ops.aten
Partial = tuple[torch.Tensor, torch.Tensor]
# A number of pairs of a query and a key. A GPU's stays there, since waiting for it would stop the host working ahead.
Pairs = float | torch.Tensor

# The queries of one head that share a sample, in sampled prefill.
TILE = 128
# cuDNN compiles a plan for each new shape. So it gets only these numbers of tokens, and flash attention what is left.
CUDNN_QUERIES, CUDNN_KEYS = (8192, 2048, 1024), (32768, 8192)
# The widest head that flash attention and our Triton kernels take.
MAX_FLASH_DIM = 256
# Scores held at once by the plain path.
PLAIN_SCORES = 1 << 24
# With fewer queries a KV head, most lanes of the CPU's kernel would be idle.
NATIVE_QUERIES = 32


class AttentionParams(NamedTuple):
    """How a layer scores its keys: the scale, the soft cap, the sliding window and the learned sinks."""

    scale: float
    softcap: float = 0.0
    sliding: int = 0  # a query sees this many keys, its own included; 0 for all
    sinks: torch.Tensor | None = None  # [q_heads]: the score of one more key, whose value is zero


class Estimate(NamedTuple):
    """What a sketch of the queries expects of some keys, in sampled prefill."""

    chances: torch.Tensor  # int16 [heads, tiles, keys], up to cpu.CERTAIN
    # [heads, tiles]: the squares of what the outliers give the keys, as far as the means alone would not take them.
    misses: torch.Tensor


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, offset: int, params: AttentionParams) -> Partial:
    """Attends causally, with the first query `offset` positions after the first key."""
    if q.is_cpu and len(q) * q.shape[1] >= NATIVE_QUERIES * k.shape[1] and all(map(_is_plain, (q, k, v))):
        return natively(q, k, v, offset, params)
    if not params.softcap and not 0 < params.sliding < offset + len(q):
        if offset >= len(k) - 1:
            return _fused(q, k, v, False, params.scale)
        if offset == 0 and len(q) == len(k):  # the one case where torch's top-left alignment is right
            return _fused(q, k, v, True, params.scale)
    return _banded(q, k, v, offset, params)


def merge(total: Partial, part: Partial) -> Partial:
    """Merges attention over two sets of keys, in float32, and may overwrite `total`. An empty part's lse is -inf."""
    if part[0].is_cuda and part[0].numel() and not any(x.requires_grad for x in (*total, *part)):
        total = total[0].float(), total[1]
        tensors = [native.describe(x) for out, lse in (total, part) for x in (out, lse[:, :, None])]
        native.launch("merge_parts", part[0], tensors, *part[0].shape)
        return total
    lse = torch.logaddexp(total[1], part[1])
    share = (part[1] - lse).exp().nan_to_num(0.0).unsqueeze(-1)
    return total[0].float().mul_(1 - share).addcmul_(part[0], share), lse


def finish(total: Partial, params: AttentionParams) -> torch.Tensor:
    """Returns the output of attention over all of a query's keys, less the share that any learned sink takes."""
    out, lse = total
    return out if params.sinks is None else out * torch.sigmoid(lse - params.sinks).unsqueeze(-1)


def scores(q: torch.Tensor, k: torch.Tensor, params: AttentionParams) -> torch.Tensor:
    """Returns the scaled and soft-capped scores, float32 [q_heads, queries, keys]."""
    folded = q.transpose(0, 1).float().reshape(k.shape[1], -1, q.shape[2]) * params.scale
    product = (folded @ k.permute(1, 2, 0).float()).view(q.shape[1], len(q), len(k))
    return product.div_(params.softcap).tanh_().mul_(params.softcap) if params.softcap else product


def band(queries: int, keys: int, offset: int, sliding: int, device: torch.device) -> torch.Tensor:
    """Returns the mask of the keys that each query sees, [queries, keys]."""
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(offset)
    return visible.triu_(offset - sliding + 1) if sliding else visible


def masked(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: torch.Tensor, params: AttentionParams
) -> Partial:
    """Attends with plain matrix products, which allow any mask, and soft-capping."""
    logits = scores(q, k, params).masked_fill_(~visible, -torch.inf)
    lse = logits.logsumexp(-1, keepdim=True)
    weights = logits.sub_(lse.nan_to_num(neginf=0.0)).exp_()
    out = weights.view(k.shape[1], -1, len(k)) @ v.transpose(0, 1).float()
    return out.view(q.shape[1], len(q), -1).transpose(0, 1), lse.squeeze(-1).T


def _is_plain(x: torch.Tensor) -> bool:
    return x.dtype == torch.float32 and not x.requires_grad


def natively(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    offset: int,
    params: AttentionParams,
    sample: tuple[int, int, int, int] = (0, 0, 0, 0),
) -> Partial:
    """Attends float32 tensors in the CPU's kernel. `sample` is a KeySample of csrc/model/prefill.h."""
    tensors = [x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v)]
    rows = [native.describe_floats(x) for x in tensors]
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2])
    scoring = offset, params.sliding, params.scale, params.softcap
    native.launch("attend_prefill", q, *rows, q.shape[2], *scoring, out.data_ptr(), lse.data_ptr(), *sample)
    return out, lse


def _banded(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, offset: int, params: AttentionParams) -> Partial:
    out = q.new_zeros(q.shape, dtype=torch.float32)
    lse = out.new_full(q.shape[:2], -torch.inf)
    step = max(1, min(256, PLAIN_SCORES // (q.shape[1] * min(len(k), params.sliding or len(k)))))
    for first in range(0, len(q), step):
        some = slice(first, min(first + step, len(q)))
        begin = max(0, offset + first - params.sliding + 1) if params.sliding else 0
        end = min(len(k), offset + some.stop)
        if begin < end:
            visible = band(some.stop - first, end - begin, offset + first - begin, params.sliding, q.device)
            out[some], lse[some] = masked(q[some], k[begin:end], v[begin:end], visible, params)
    return out, lse


def _fused(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: float) -> Partial:
    if q.is_cpu:
        return _grouped(aten._scaled_dot_product_flash_attention_for_cpu, q, k, v, causal, scale)
    if q.shape[2] % 8:
        return _banded(q, k, v, 0 if causal else len(k), AttentionParams(scale))
    if q.dtype == torch.float32 or q.shape[2] > MAX_FLASH_DIM:
        return _grouped(_efficient, q, k, v, causal, scale)
    q, k, v = (x.contiguous() for x in (q, k, v))
    uncut = (
        len(q) < min(CUDNN_QUERIES) or len(k) < min(CUDNN_KEYS) or (len(q) in CUDNN_QUERIES and len(k) in CUDNN_KEYS)
    )
    if causal or uncut or not _cudnn_runs(_heads_first(q, k, v), causal):
        return _flash(q, k, v, causal, scale)
    pieces = list(zip(_cut(k, CUDNN_KEYS), _cut(v, CUDNN_KEYS), strict=True))
    parts = [
        functools.reduce(merge, (_flash(some, *rows, causal, scale) for rows in pieces))
        for some in _cut(q, CUDNN_QUERIES)
    ]
    return parts[0] if len(parts) == 1 else (torch.cat([x for x, _ in parts]), torch.cat([x for _, x in parts]))


def _cut(x: torch.Tensor, sizes: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
    """Splits tokens into as many parts of each size as fit, and the rest."""
    left, lengths = len(x), []
    for size in sizes:
        count, left = divmod(left, size)
        lengths += [size] * count
    return x.split([*lengths, left] if left else lengths)


def _heads_first(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(x.transpose(0, 1).unsqueeze(0) for x in tensors)


def _flash(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: float) -> Partial:
    heads_first = _heads_first(q, k, v)
    if len(q) in CUDNN_QUERIES and len(k) in CUDNN_KEYS and _cudnn_runs(heads_first, causal):
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(*heads_first, None, True, 0.0, causal, scale=scale)
    elif flash_attn := _flash_attn():
        out, lse, _ = flash_attn(q[None], k[None], v[None], softmax_scale=scale, causal=causal, return_attn_probs=True)
        out = out.transpose(1, 2)
    else:
        out, lse, *_ = aten._scaled_dot_product_flash_attention(*heads_first, 0.0, causal, scale=scale)
    return out[0].transpose(0, 1), lse.reshape(q.shape[1], len(q)).T


def _grouped(
    kernel: Callable[..., Any], q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: float
) -> Partial:
    """Calls a kernel that knows nothing of grouped queries, with each KV head as one entry of a batch."""
    q = q.unflatten(1, (k.shape[1], -1)).permute(1, 2, 0, 3)
    k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (k, v))
    k, v = k.transpose(0, 1)[:, None], v.transpose(0, 1)[:, None]
    if causal:
        out, lse = kernel(q.contiguous(), k.expand(q.shape), v.expand(q.shape), is_causal=True, scale=scale)
    else:  # a group's queries, end to end, read each key once
        out, lse = kernel(q.contiguous().flatten(1, 2)[:, None], k, v, is_causal=False, scale=scale)
    return out.reshape(-1, *q.shape[2:]).transpose(0, 1), lse.reshape(-1, q.shape[2]).T


def _efficient(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool, scale: float) -> Partial:
    out, lse, *_ = aten._scaled_dot_product_efficient_attention(
        q, k.contiguous(), v.contiguous(), None, True, 0.0, is_causal, scale=scale
    )
    return out, lse[:, :, : q.shape[2]]  # it pads the lse


def _cudnn_runs(heads_first: tuple[torch.Tensor, ...], causal: bool) -> bool:
    q, k, v = heads_first
    return torch.backends.cuda.can_use_cudnn_attention(torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, causal, True))


@functools.cache
def _flash_attn() -> Callable[..., Any] | None:
    try:
        from flash_attn import flash_attn_func
    except ImportError:
        return None
    return flash_attn_func  # type: ignore[no-any-return]
