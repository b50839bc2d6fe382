"""Under a budget, SKETCH lets a sample stand in for the tokens that it leaves out."""

from types import SimpleNamespace

import pytest
import torch

import reference
from operator_rig import Rig
from reference import close
from sparse_kv import SparseCache
from sparse_kv.attention.batch import Mode

LENGTH, BUDGET, SINK, WINDOW = 6001, 512, 4, 64
POOL = range(SINK, LENGTH - WINDOW)
PLACES = BUDGET - SINK - WINDOW


def step(q, k, v, device, mass=None, **options):
    """The last token's output, and what it attended per KV head."""
    sizes = {"num_attention_heads": q.shape[1], "num_key_value_heads": k.shape[1], "hidden_size": q[0].numel()}
    cache = SparseCache(SimpleNamespace(num_hidden_layers=1, **sizes), BUDGET, **{"kv_type": "FP32"} | options)
    q, k, v = (x.to(device) for x in (q, k, v))
    on_mass = None if mass is None else lambda _, kept: mass.copy_(kept)
    rig = Rig.of(cache, q)
    rig.write(0, 0, k[:-1], v[:-1])
    return rig.attend(Mode.DECODE, -1, q, k[-1:], v[-1:], on_mass=on_mass).cpu(), rig.selected()


@pytest.fixture(scope="module")
def sample():
    """The tokens that are attended in each half of the context while the other half has all the heavy ones."""
    found, q = [], torch.ones(1, 1, 64)
    for light in (POOL[: len(POOL) // 2], POOL[len(POOL) // 2 :]):
        k = 1 + 0.1 * torch.randn(LENGTH, 1, 64, generator=torch.Generator().manual_seed(0))
        k[light] *= -1
        found += [token for token in step(q, k, k, "cpu")[1][0] if token in light]
    return found


def test_the_sample_is_a_quarter_of_the_places_evenly_spread_and_out_of_step_with_any_table(sample):
    assert len(sample) == PLACES // 4
    stratum = len(POOL) / len(sample)
    assert all(abs(token - SINK - (i + 0.5) * stratum) < 1.5 * stratum for i, token in enumerate(sample))
    for period in range(2, 2 * round(stratum)):  # at one of them, an even stride would meet a single column
        assert len({token % period for token in sample}) >= min(period, 10)


def heavy_and_light(sample, group, discord):
    """Returns q, k, v and the heavy tokens, of which the sample has its share.

    The light tokens' values are 1 in the first channel, and in the second the sample's halves differ by `discord`.
    """
    torch.manual_seed(0)
    direction = torch.randn(1, 2, 64)
    q = direction.repeat_interleave(group, 1) + 0.1 * torch.randn(1, 2 * group, 64)
    k, v = 0.01 * torch.randn(LENGTH, 2, 64), torch.zeros(LENGTH, 2, 64)
    others = [POOL[i] for i in torch.randperm(len(POOL)) if POOL[i] not in sample]
    heavy = (sample[::19] + others)[: PLACES - len(sample)]
    k[heavy] += 24 * direction / direction.square().sum(-1, keepdim=True)
    v[POOL, :, 0], v[sample[::2], :, 1], v[sample[1::2], :, 1] = 1, discord, -discord
    v[heavy] = 0
    return q, k, v, heavy


@pytest.mark.parametrize("measured", [False, True])
@pytest.mark.parametrize(("group", "mode"), [(1, "SEPARATE"), (5, "SEPARATE"), (2, "SHARED")])
def test_the_light_tokens_of_the_sample_count_as_far_as_its_halves_agree(sample, group, mode, measured, device):
    """In full agreement they stand for all light tokens, as in dense attention. In none, each counts once."""
    pulls, mass = [], torch.zeros(1, 2 * group) if measured else None
    for discord in (0, 0.3, 0.6, 0.9, 2):
        q, k, v, heavy = heavy_and_light(sample, group, discord)
        out, chosen = step(q, k, v, device, mass, block_selection_mode=mode)
        wanted = sorted({*range(SINK), *heavy, *sample, *range(LENGTH - WINDOW, LENGTH)})
        assert chosen == [wanted] * 2
        if measured:  # of the tokens themselves
            close(mass, reference.weights(q, k)[:, 0].softmax(-1)[:, wanted].sum(1)[None])
        pulls.append(out[0, :, 0])
    close(pulls[0], reference.attention(q, k, v)[0][0, :, 0], 3e-3)
    assert (torch.stack(pulls).diff(dim=0) < -0.02).all()
    close(out, reference.attention(q, k, v, reference.only(chosen, LENGTH, 2 * group))[0])


@pytest.mark.gpu
def test_a_gpu_weighs_the_sample_as_the_cpu_does(sample):
    q, k, v, _ = heavy_and_light(sample, 5, 0.5)
    close(step(q, k, v, "cuda")[0], step(q, k, v, "cpu")[0], 1e-4)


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


def test_a_sampled_token_that_loses_a_tie_is_still_attended(sample, device):
    q, k, v = torch.randn(1, 2, 64), torch.ones(LENGTH, 2, 64), torch.randn(LENGTH, 2, 64)
    for chosen in step(q, k, v, device)[1]:
        assert set(sample) <= set(chosen)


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
