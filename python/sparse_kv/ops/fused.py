"""Normalization and rotary embedding, each as one native call. Both return None for tensors that they do not take."""

import torch

from sparse_kv.core import native
from sparse_kv.core.options import FORMAT_OF, FORMATS

Tensor = torch.Tensor
_FORMATS = {"cpu": {torch.float32: FORMATS.index("FP32")}, "cuda": {x: FORMATS.index(FORMAT_OF[x]) for x in FORMAT_OF}}


def shared_format(first: Tensor, *others: Tensor) -> int | None:
    """Returns the native format that tensors share, if they are on one device, and no gradient is wanted."""
    dtype, device = first.dtype, first.device
    if torch.is_grad_enabled() or type(first) is not Tensor or not first.numel():
        return None
    for x in others:
        if x.dtype is not dtype or x.device != device:
            return None
    return _FORMATS.get(device.type, {}).get(dtype)


def rms_norm(x: Tensor, weight: Tensor, offset: float, epsilon: float) -> Tensor | None:
    """Returns x / rms(x) * (offset + weight), over the last axis."""
    if (format := shared_format(x, weight)) is None or x.shape[-1] != (columns := weight.numel()):
        return None
    x, weight = x.contiguous(), weight.contiguous()
    out, rows = torch.empty_like(x), x.numel() // columns
    native.launch(
        "rms_norm", x, x.data_ptr(), weight.data_ptr(), out.data_ptr(), format, rows, columns, offset, epsilon
    )
    return out


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor] | None:
    """Rotates the first channels of [batch, heads, tokens, head_dim], by angles [batch or 1, tokens, channels]."""
    if (format := shared_format(q, k, cos, sin)) is None or (q.dim(), k.dim(), cos.dim()) != (4, 4, 3):
        return None
    (batch, heads, tokens, size), (rows, count, channels), kv_heads = q.shape, cos.shape, k.shape[1]
    if k.shape != (batch, kv_heads, tokens, size) or sin.shape != cos.shape or channels > size or channels % 2:
        return None
    out = torch.empty_like(q), torch.empty_like(k)
    strides = [x.stride() for x in (q, k, *out, cos, sin)]
    if count != tokens or rows not in (1, batch) or any(each[-1] != 1 for each in strides):
        return None
    strides[4:] = [(each[0] * (rows > 1), 0, each[1]) for each in strides[4:]]
    tensors = [(x.data_ptr(), each[:3]) for x, each in zip((q, k, *out, cos, sin), strides, strict=True)]
    native.launch("rotary", q, tensors, format, batch, tokens, heads, kv_heads, size, channels)
    return out
