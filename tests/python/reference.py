"""What the tests compare with: float64 attention in torch, and gguf's quantizers."""

import gguf
import torch

FORMATS = ["FP16", "BF16", "FP32", "Q8_0", "Q4_0"]
BLOCK_ANCHORS = {"BLOCK_MEAN": 1, "BLOCK_MAX": 1, "QUEST": 2, "FIXED": 2, "DYNAMIC": 2}
ANCHORS = {**BLOCK_ANCHORS, "SKETCH": 1}


def weights(q, k, visible=None, scale=None, softcap=None):
    """Scaled scores [q_heads, queries, keys] of [tokens, heads, dim] tensors; causal unless `visible` is given."""
    q, k = q.double(), k.double().repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if visible is None:
        visible = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
    return scores.masked_fill(~visible.to(q.device), -torch.inf)


def attention(q, k, v, visible=None, **params):
    """The output [queries, q_heads, dim] and the lse [queries, q_heads]."""
    scores = weights(q, k, visible, **params)
    v = v.double().repeat_interleave(q.shape[1] // v.shape[1], 1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v), scores.logsumexp(-1).T


def only(positions_per_kv_head, length, q_heads):
    """A mask for one query that sees just these positions."""
    visible = torch.zeros(len(positions_per_kv_head), 1, length, dtype=torch.bool)
    for head, positions in enumerate(positions_per_kv_head):
        visible[head, 0, list(positions)] = True
    return visible.repeat_interleave(q_heads // len(visible), 0)


def stored(x, kv_type):
    """What a format keeps of float32 values."""
    if not kv_type.startswith("Q"):
        return x.to({"FP16": torch.float16, "BF16": torch.bfloat16, "FP32": torch.float32}[kv_type]).float()
    kind = gguf.GGMLQuantizationType[kv_type]
    padded = torch.nn.functional.pad(x.float(), (0, -x.shape[-1] % 32)).numpy()
    return torch.from_numpy(gguf.dequantize(gguf.quantize(padded, kind), kind))[..., : x.shape[-1]]


def rounding(*formats):
    """What a kernel may add to the error of the stored rows. Integer and AMX products have 16-bit factors."""
    return 5e-4 if "Q8_0" in formats or "Q4_0" in formats or "BF16" in formats else 1e-5


def close(got, want, tolerance=1e-5):
    torch.testing.assert_close(got.double().cpu(), want.double().cpu(), atol=tolerance, rtol=tolerance)


def rotary(x, positions, base=1e6):
    """Rotary embedding of [tokens, heads, dim], pairing channel i with i + dim / 2."""
    half = x.shape[-1] // 2
    angles = positions.double()[:, None, None] * base ** (-torch.arange(half).double() / half)
    a, b = x[..., :half].double(), x[..., half:].double()
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1).float()
