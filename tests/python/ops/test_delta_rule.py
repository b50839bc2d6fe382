"""The gated delta rule's kernels, against transformers' own layer in float64."""

import copy
import random

import pytest
import torch
import transformers

from engines import assert_stock, exact_engine, prompt, run
from sparse_kv.models import delta_rule
from sparse_kv.models.packed_recurrence import _cache_name

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.03, torch.float16: 0.004}
PLACES = [("cpu", torch.float32), *(pytest.param("cuda", x, marks=pytest.mark.gpu) for x in TOLERANCES)]


def layer_and_cache(pick, dtype):
    heads = {"linear_num_key_heads": (keys := pick([1, 2])), "linear_num_value_heads": keys * pick([1, 3])}
    dims = {"linear_key_head_dim": pick([6, 32, 128]), "linear_value_head_dim": pick([10, 64, 128])}
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "vocab_size": 8, "linear_conv_kernel_dim": pick([2, 4, 8])}
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text", layer_types=["linear_attention"], **sizes, **heads, **dims
    )
    mixer = transformers.AutoModel.from_config(config).layers[0].linear_attn
    for weight in mixer.parameters():
        weight.data.normal_(0, 0.3)
    # The kernels and their oracle get the same numbers, since a head's norm magnifies any rounding where a query misses
    # its keys. A plain product's last bits would also follow the number of tokens.
    for name in delta_rule.INPUT_PROJECTIONS:
        mixer._modules[name].register_forward_hook(
            lambda own, x, out: (x[0].to(dtype).double() @ own.weight.double().T).to(dtype).to(out.dtype)
        )
    return mixer.to(dtype).double(), transformers.DynamicCache(config=config)


def state_of(cache):
    own = cache.layers[0]
    return {"conv.0": own.conv_states[0].clone(), "recurrent.0": own.recurrent_states[0].clone()}


@torch.no_grad()
@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize("seed", range(8))
def test_outputs_and_states_equal_the_layer_s_and_have_the_same_bits_alone(seed, device, dtype):
    pick = random.Random(seed).choice
    (mixer, cache), batch, count = layer_and_cache(pick, dtype), pick([1, 3]), pick([1, 2, 5])
    hidden, how = torch.randn(batch, 9 + count, 32, dtype=torch.float64), {_cache_name(mixer): cache}
    mixer(hidden[:, :9], **how)
    dtypes = {"conv.0": dtype, "recurrent.0": pick([dtype, torch.float32])}
    state = {name: x.to(device, dtypes[name]).contiguous() for name, x in state_of(cache).items()}
    ours, alone, tokens = copy.deepcopy(mixer).to(device, dtype), copy.deepcopy(state), hidden[:, 9:].to(device, dtype)
    kept = {name: x.new_empty(count - 1, *x.shape) for name, x in state.items()}
    out = delta_rule.run(ours, tokens, state, kept)
    for i in range(count):
        want = {"out": mixer(hidden[:, 9 + i, None], **how)[:, 0], **state_of(cache)}
        got = state if i == count - 1 else {name: x[i] for name, x in kept.items()}
        for name, x in (got | {"out": out[:, i]}).items():
            error = float((x.cpu() - want[name]).norm() / want[name].norm())
            assert error < TOLERANCES[dtype], (name, i)
        delta_rule.run(ours, tokens[:, i, None], alone, {})
        assert all(torch.equal(alone[name], got[name]) for name in alone)


@torch.no_grad()
@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize("seed", range(8))
def test_a_prompt_equals_the_layer_s_and_has_the_same_bits_however_it_is_cut(seed, device, dtype):
    pick = random.Random(seed).choice
    (mixer, cache), batch, count = layer_and_cache(pick, dtype), pick([1, 2]), pick([16, 17, 45, 130])
    hidden = torch.randn(batch, count, 32, dtype=torch.float64)
    want = {"out": mixer(hidden, **{_cache_name(mixer): cache}), **state_of(cache)}
    ours, dtypes = copy.deepcopy(mixer).to(device, dtype), {"conv.0": dtype, "recurrent.0": torch.float32}

    def read(sizes):
        state = {name: torch.zeros(want[name].shape, dtype=own, device=device) for name, own in dtypes.items()}
        outs = [delta_rule.run(ours, x, state, None) for x in hidden.to(device, dtype).split(sizes, 1)]
        return {"out": torch.cat(outs, 1), **state}

    whole, cut = read(count), read([1, 2, count - 10, 7])
    for name, x in whole.items():
        assert float((x.cpu() - want[name]).norm() / want[name].norm()) < TOLERANCES[dtype], name
    assert all(torch.equal(whole[name], cut[name]) for name in dtypes)


@pytest.mark.parametrize("spoiled", [False, True])
def test_the_engine_takes_the_kernels_only_if_they_agree_with_the_model(spoiled, device, monkeypatch):
    decode, calls = delta_rule.run, []

    def counted(*given):
        calls.append(out := decode(*given))
        return -out if spoiled else out

    monkeypatch.setattr(delta_rule, "run", counted)
    assert_stock("qwen3_5_text", [prompt(40)], run(exact_engine("qwen3_5_text", device=device), [prompt(40)]))
    assert not any(out is None for out in calls) and (len(calls) == 1) == spoiled
