"""A saved cache goes only with a model that would make the same keys: the same adapters, and the same settings."""

import copy

import pytest
import torch

from models import exact_cache, logits, tokens, twins
from reference import close
from sparse_kv import SparseCache

REFUSED = "the weights differ, or the adapters in use"


def lora(**changes):
    settings = {"target_modules": ["k_proj", "v_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return pytest.importorskip("peft").LoraConfig(**settings | changes)


def adapted(model, config, name="default"):
    return pytest.importorskip("peft").get_peft_model(copy.deepcopy(model), config, name).eval()


def saved(model, path, ids):
    logits(model, ids, cache := exact_cache(model))
    cache.save(path)
    return path


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
@pytest.mark.parametrize("wrapped", [True, False])
def test_a_cache_loads_only_under_the_adapter_that_made_it(wrapped, tmp_path):
    base, ids = twins()[0], tokens(41)
    model = adapted(base, lora(), "first") if wrapped else copy.deepcopy(base)
    if not wrapped:
        model.add_adapter(lora(), "first")
    path, expected = saved(model, tmp_path / "a.skv", ids[:, :40]), logits(model, ids)[:, 40:]
    model.add_adapter("second", lora()) if wrapped else model.add_adapter(lora(), "second")
    model.set_adapter("second")
    for other in (model, base):
        with pytest.raises(ValueError, match=REFUSED):
            SparseCache.load(path, other)
    model.set_adapter("first")
    close(logits(model, ids[:, 40:], SparseCache.load(path, model)), expected, 1e-4)


def test_an_adapter_that_is_turned_off_leaves_the_base_model(tmp_path):
    base, ids = twins()[0], tokens(40)
    model = adapted(base, lora())
    plain, own = saved(base, tmp_path / "a.skv", ids), saved(model, tmp_path / "b.skv", ids)
    with model.disable_adapter():
        assert SparseCache.load(plain, model).get_seq_length() == 40
        with pytest.raises(ValueError, match=REFUSED):
            SparseCache.load(own, model)
    with pytest.raises(ValueError, match=REFUSED):
        SparseCache.load(plain, model)


def test_an_adapters_strength_counts_and_its_name_does_not(tmp_path):
    base, models = twins()[0], []
    for name, alpha in (("one", 8), ("two", 8), ("one", 16)):
        torch.manual_seed(1)
        models.append(adapted(base, lora(lora_alpha=alpha), name))
    path = saved(models[0], tmp_path / "a.skv", tokens(40))
    assert SparseCache.load(path, models[1]).get_seq_length() == 40
    with pytest.raises(ValueError, match=REFUSED):
        SparseCache.load(path, models[2])


def test_a_cache_is_not_saved_as_that_of_an_adapter_that_came_later(tmp_path):
    model = adapted(twins()[0], lora())
    model.add_adapter("other", lora())
    logits(model, tokens(40), cache := exact_cache(model))
    model.set_adapter("other")
    with pytest.raises(RuntimeError, match="not those that filled this cache"):
        cache.save(tmp_path / "a.skv")


def test_an_adapter_that_adds_tokens_is_refused(tmp_path):
    base = twins()[0]
    config = pytest.importorskip("peft").PromptTuningConfig(num_virtual_tokens=4, task_type="CAUSAL_LM")
    with pytest.raises(ValueError, match="PEFT adapter that adds tokens"):
        SparseCache.load(saved(base, tmp_path / "a.skv", tokens(40)), adapted(base, config))


def test_a_setting_that_changes_later_layers_keys_counts(tmp_path):
    model = twins("qwen3_moe")[0]
    path = saved(model, tmp_path / "a.skv", tokens(40))
    model.config.num_experts_per_tok = 1
    with pytest.raises(ValueError, match="its num_experts_per_tok is 2, and this model's is 1"):
        SparseCache.load(path, model)
