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


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, return_attn_probs=False):
    """torch's CPU kernel behind flash-attn's interface, in which tensors are [batch, tokens, heads, head_dim].

    Its lse is [batch, heads, queries], and its causal mask ends at the last key.
    """
    assert q.dim() == k.dim() == v.dim() == 4 and not dropout_p
    q, k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    mask = torch.full((q.shape[2], k.shape[2]), -torch.inf).triu(k.shape[2] - q.shape[2] + 1) if causal else None
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask, scale=softmax_scale)
    return (out.transpose(1, 2), lse.contiguous(), None) if return_attn_probs else out.transpose(1, 2)


@pytest.mark.parametrize(("queries", "causal"), [(50, True), (50, False), (7, False)])
def test_flash_attn_is_called_as_it_documents(monkeypatch, queries, causal):
    monkeypatch.setattr(prefill, "_flash_attn", lambda: flash_attn_func)
    q, k, v = (x[0] for x in qkv(50))
    visible = torch.ones(queries, 50, dtype=torch.bool)
    wanted = reference.attention(q[:queries], k, v, visible.tril() if causal else visible, scale=0.2)
    for got, want in zip(prefill._flash(q[:queries], k, v, causal, 0.2), wanted, strict=True):
        close(got, want)
