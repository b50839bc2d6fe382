"""Under a budget, SKETCH lets a sample stand in for the tokens that it leaves out."""

from types import SimpleNamespace

import pytest
import torch

import reference
from reference import close
from sparse_kv import SparseCache
from sparse_kv.attention.batch import Mode
from sparse_kv.bench.rig import Rig

LENGTH, BUDGET, SINK, WINDOW = 6001, 512, 4, 64
COUNT, POOL = (BUDGET - SINK - WINDOW) // 4, LENGTH - SINK - WINDOW
SAMPLE = [SINK + s * (POOL // COUNT) + ((s + 1) * 0x9E3779B9 % 2**32 * (POOL // COUNT) >> 32) for s in range(COUNT)]


def step(q, k, v, device, mass=None, **options):
    """The last token's output, and what it attended per KV head."""
    sizes = {"num_attention_heads": q.shape[1], "num_key_value_heads": k.shape[1], "hidden_size": q[0].numel()}
    cache = SparseCache(SimpleNamespace(num_hidden_layers=1, **sizes), BUDGET, **{"kv_type": "FP32"} | options)
    q, k, v = (x.to(device) for x in (q, k, v))
    on_mass = None if mass is None else lambda _, kept: mass.copy_(kept)
    rig = Rig.of(cache, q)
    rig.write(0, 0, k[:-1], v[:-1])
    return rig.attend(Mode.DECODE, -1, q, k[-1:], v[-1:], on_mass=on_mass).cpu(), rig.selected()


@pytest.mark.parametrize("measured", [False, True])
@pytest.mark.parametrize(("group", "mode"), [(1, "SEPARATE"), (5, "SEPARATE"), (2, "SHARED")])
def test_the_light_tokens_of_the_sample_count_as_far_as_its_halves_agree(group, mode, measured, device):
    """Every token is clearly heavy or clearly light, and some of each are in the sample."""
    direction = torch.randn(1, 2, 64)
    q = direction.repeat_interleave(group, 1) + 0.1 * torch.randn(1, 2 * group, 64)
    k, v = 0.1 * torch.randn(LENGTH, 2, 64), torch.randn(LENGTH, 2, 64)
    others = [i for i in (torch.randperm(POOL) + SINK).tolist() if i not in SAMPLE]
    heavy = SAMPLE[::5] + others[: BUDGET - SINK - WINDOW - COUNT - len(SAMPLE[::5])]
    k[heavy] += 24 * direction / direction.square().sum(-1, keepdim=True)
    v[heavy] += 0.4
    mass = torch.zeros(1, 2 * group) if measured else None
    out, chosen = step(q, k, v, device, mass, block_selection_mode=mode)

    wanted = sorted({*range(SINK), *heavy, *SAMPLE, *range(LENGTH - WINDOW, LENGTH)})
    assert chosen == [wanted] * 2
    weights, values = reference.weights(q, k)[:, 0].softmax(-1), v.double().repeat_interleave(group, 1)

    def sums(positions):
        return torch.einsum("hk,khd->hd", weights[:, positions], values[positions]), weights[:, positions].sum(1, True)

    base, total = sums([i for i in wanted if i in heavy or i not in SAMPLE])
    (even, even_total), (odd, odd_total) = (sums([i for i in SAMPLE[half::2] if i not in heavy]) for half in (0, 1))
    a, b = even - even_total * base / total, odd - odd_total * base / total
    share = (4 * (a * b).sum(1, True) / (a + b).square().sum(1, True)).clamp(0, 1)
    assert share.min() > 0.2 and share.max() < 0.98
    factor = (share * POOL / COUNT / (1 + (1 - share) * POOL / COUNT * (even_total + odd_total) / total)).clamp(min=1)
    close(out[0], (base + factor * (even + odd)) / (total + factor * (even_total + odd_total)))
    if measured:  # of the tokens themselves
        close(mass, weights[:, wanted].sum(1)[None])


@pytest.mark.parametrize("kv_type", ["Q8_0", "Q4_0"])
def test_a_diffuse_head_is_far_closer_to_dense_than_under_top_k(kv_type, device):
    """Values follow their keys, as in a model's first layer, so the heaviest tokens are not typical."""
    q, k = torch.randn(1, 1, 64), torch.randn(LENGTH, 1, 64)
    v = 0.3 * torch.randn(LENGTH, 1, 64) + (k * q).sum(-1, keepdim=True) / 8
    dense = reference.attention(q, k, v)[0]
    ours, top_k = (step(q, k, v, device, anchor_type=name, kv_type=kv_type)[0] - dense for name in ("SKETCH", "EXACT"))
    assert ours.norm() < top_k.norm() / 5


@pytest.mark.parametrize("options", [{"token_step": 2}, {"layer_step": 2}, {"anchor_type": "EXACT"}])
def test_otherwise_every_token_counts_once(options, device):
    q, k, v = torch.randn(1, 2, 64), torch.randn(LENGTH, 2, 64), torch.randn(LENGTH, 2, 64)
    out, chosen = step(q, k, v, device, **options)
    assert sum(map(len, chosen)) == 2 * BUDGET
    close(out, reference.attention(q, k, v, reference.only(chosen, LENGTH, 2))[0])


def test_a_sample_of_noise_hardly_counts(device):
    """It costs about what its places would have given the heaviest tokens: a factor of sqrt(4 / 3)."""
    q, k, v = torch.randn(1, 4, 128), torch.randn(LENGTH, 4, 128), torch.randn(LENGTH, 4, 128)
    dense = reference.attention(q, k, v)[0]
    ours, top_k = (step(q, k, v, device, anchor_type=name)[0] - dense for name in ("SKETCH", "EXACT"))
    assert ours.norm() < 1.3 * top_k.norm()


def test_a_sampled_token_that_loses_a_tie_is_still_attended(device):
    q, k, v = torch.randn(1, 2, 64), torch.ones(LENGTH, 2, 64), torch.randn(LENGTH, 2, 64)
    for chosen in step(q, k, v, device)[1]:
        assert set(SAMPLE) <= set(chosen)


@pytest.mark.parametrize("mode", [Mode.DECODE, Mode.EXTEND])
def test_at_a_long_length_the_default_samples_the_whole_context_finely(mode, device):
    """A few tokens hold a quarter of the attention. Among the others, the first half and the latest stand out."""
    length, count, direction = 300_000, 1 if mode is Mode.DECODE else 3, torch.randn(32)
    q, k = direction + 0.05 * torch.randn(count, 4, 32), 0.05 * torch.randn(length, 1, 32)
    v, heavy = 0.3 * torch.randn(length, 1, 32), torch.randint(length, (300,))
    k[heavy] += 33 * direction / direction.square().sum()
    v[: length // 2] += 2
    v[-3000:] += 30
    v[heavy] = -1.0
    config = SimpleNamespace(num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=1, hidden_size=128)
    rig = Rig.of(SparseCache(config, extend_tokens=4), q.to(device))
    rig.write(0, 0, k[:-count].to(device), v[:-count].to(device))
    out = rig.attend(mode, length - count, *(x[-count:].to(device) for x in (q, k, v)))
    assert (out.cpu() - reference.attention(q, k, v)[0]).abs().max() < 0.03
