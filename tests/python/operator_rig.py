"""DynamicScaledDotProductAttention at a tiny shape."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from sparse_kv import DynamicScaledDotProductAttention
from sparse_kv.gpu import decoder

# bench/ cannot be on the path, since its server.py would hide the folder server/.
Rig = runpy.run_path(str(Path(__file__).parents[2] / "bench/rig.py"))["Rig"]


def operator(device="cpu", layers=2, q_heads=4, kv_heads=2, head_dim=64, **options):
    config = SimpleNamespace(
        num_hidden_layers=layers,
        num_attention_heads=q_heads,
        num_key_value_heads=kv_heads,
        hidden_size=q_heads * head_dim,
    )
    defaults = {
        "max_seq_len": 4096,
        "block_size": 32,
        "local_windows_len": 64,
        "topk": 1000,
        "threads_num": 2,
        "kv_type": "FP32",
    }
    return DynamicScaledDotProductAttention(config=config, device=device, **defaults | options)


def qkv(tokens, device="cpu", batch=1, dtype=torch.float32, q_heads=4, kv_heads=2, head_dim=64):
    """Transposed views, as a model has them."""
    sizes = [(batch, heads, tokens, head_dim) for heads in (q_heads, kv_heads, kv_heads)]
    return [torch.randn(size).to(device, dtype).transpose(1, 2) for size in sizes]


def feed(attention, tensors, begin, end, mode="prefill", layer=0):
    """Returns [batch, tokens, q_heads, dim]."""
    return attention.apply(layer, len(tensors[0]), begin, *(x[:, begin:end] for x in tensors), mode).transpose(1, 2)


def rig(attention, b=0):
    return Rig(attention._backend, attention._sequences[b])


def selected(attention):
    """The CPU's positions at the latest step, per KV head, and those that a GPU attended itself."""
    return rig(attention).selected(len(attention._sequences))


def fail_with_a_dead_worker(attention, tensors, past):
    """A GPU's step that no thread answers gives NaN, and the next call raises."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoder, "TIMEOUT_SECONDS", 0.2)
        patch.setattr(decoder.Decoder, "_arm", lambda *_: 0)
        assert feed(attention, tensors, past, past + 1, "generate").isnan().all()
    with pytest.raises(RuntimeError, match="stopped waiting"):
        feed(attention, tensors, past, past + 1, "generate")
