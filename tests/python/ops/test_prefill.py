"""Attention over pieces, and merging them."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reference
from operator_rig import qkv
from reference import close
from sparse_kv.ops import prefill
from sparse_kv.ops.prefill import AttentionParams


@given(
    length=st.integers(1, 400),
    queries=st.integers(1, 300),
    cuts=st.lists(st.integers(0, 400), max_size=4),
    softcap=st.sampled_from([0.0, 1.5]),
    sliding=st.sampled_from([0, 1, 16, 300]),
)
def test_any_cut_of_the_keys_merges_to_float64(length, queries, cuts, softcap, sliding):
    q, k, v = (x[0] for x in qkv(length))
    q, edges = q[-queries:], sorted({0, length, *(cut for cut in cuts if cut < length)})
    total = (torch.zeros_like(q), torch.full(q.shape[:2], -torch.inf))
    for begin, end in itertools.pairwise(edges):
        part = prefill.attend(
            q, k[begin:end], v[begin:end], length - len(q) - begin, AttentionParams(0.2, softcap, sliding)
        )
        total = prefill.merge(total, part)
    distance = torch.arange(length - len(q), length)[:, None] - torch.arange(length)
    visible = (distance >= 0) & (distance < (sliding or length))
    for got, want in zip(total, reference.attention(q, k, v, visible, scale=0.2, softcap=softcap), strict=True):
        close(got, want)


@pytest.mark.parametrize(("q_heads", "head_dim"), [(2, 64), (6, 20), (16, 256), (4, 512)])
@pytest.mark.parametrize("params", [AttentionParams(0.1), AttentionParams(0.1, 2.0, 100)])
def test_every_cpu_kernel_equals_float64(isa, q_heads, head_dim, params):
    q, k, v = (x[0] for x in qkv(333, q_heads=q_heads, head_dim=head_dim))
    visible = prefill.band(150, 333, 183, params.sliding, q.device)
    want = reference.attention(q[183:], k, v, visible, scale=0.1, softcap=params.softcap)
    for got, wanted in zip(prefill.attend(q[183:], k, v, 183, params), want, strict=True):
        close(got, wanted)
    k[300, 0, 3] = torch.nan
    assert prefill.attend(q[183:], k, v, 183, params)[0][117, 0].isnan().all()


@pytest.mark.gpu
def test_flash_attn_is_called_as_it_documents(monkeypatch):
    calls = []

    def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, return_attn_probs=False):
        calls.append((causal, return_attn_probs))
        out, lse = reference.attention(q[0], k[0], v[0], scale=softmax_scale)
        return out[None].to(q.dtype), lse.T[None].float().contiguous(), None

    monkeypatch.setattr(prefill, "_flash_attn", lambda: flash_attn_func)
    q, k, v = (x[0] for x in qkv(50, "cuda", dtype=torch.float16))
    for got, want in zip(
        prefill.attend(q, k, v, 0, AttentionParams(0.2)), reference.attention(q, k, v, scale=0.2), strict=True
    ):
        close(got, want, 2e-3)
    assert calls == [(True, True)]
