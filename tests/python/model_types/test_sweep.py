"""Each model of transformers equals the stock one through every front end, or is refused by name."""

from pathlib import Path

import pytest
import torch
import transformers

from models import exact_cache, logits
from reference import close
from sparse_kv import prepare
from sweep import EQUAL, FRONT_ENDS, MODEL_TYPES, UNBUILT, outcomes, tiny_model


def documented():
    """The outcome for `LLM` that the manual's table gives, by model type."""
    table = (Path(__file__).parents[3] / "docs/models.md").read_text().partition("| outcome | types |\n|---|---|\n")[2]
    rows = (line.strip("| ").split(" | ") for line in table.partition("\n\n")[0].splitlines())
    return {name: outcome for outcome, names in rows for name in names.split(", ")}


DOCUMENTED = documented()
# Releases before the table's have other names for some layers, and attention of their own in these types.
OLDER = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27)
OWN_ATTENTION = ("codegen", "falcon", "gptj") if OLDER else ()


def test_the_manuals_table_is_read():
    assert list(DOCUMENTED.values()).count(EQUAL) >= 111 and DOCUMENTED["llama"] == EQUAL != DOCUMENTED["bloom"]


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_model_is_right_or_refused_by_name(model_type):
    found = outcomes(model_type)
    if model_type in OWN_ATTENTION:
        assert found["LLM"] in (EQUAL, DOCUMENTED["bloom"])
    elif DOCUMENTED.get(model_type) == EQUAL:
        assert found == dict.fromkeys(FRONT_ENDS, EQUAL)
    elif found["LLM"] == UNBUILT:
        pytest.skip("no tiny model of this type could be made")
    elif DOCUMENTED.get(model_type, UNBUILT) != UNBUILT and not OLDER:
        assert found["LLM"] == DOCUMENTED[model_type]


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("bart", {}), ("roberta", {"is_decoder": True}), ("llama4_text", {"attention_chunk_size": None})],
)
def test_a_model_that_counts_positions_itself_runs_only_with_sparse_cache(model_type, changes):
    changes |= {"layer_types": ["full_attention"] * 4, "no_rope_layers": [1, 0] * 2} if "llama" in model_type else {}
    if tiny_model(model_type, **changes) is None:
        pytest.skip("this transformers cannot run it either")
    found = outcomes(model_type, **changes)
    assert found["SparseCache"] == found["prepare"] == EQUAL and "counts positions itself" in found["LLM"]


@pytest.mark.parametrize(("model_type", "changes"), [("bert", {}), ("llama", {"is_causal": False})])
def test_attention_that_is_not_causal_is_refused(model_type, changes):
    assert outcomes(model_type, **changes) == dict.fromkeys(FRONT_ENDS, "its attention is not causal")


@pytest.mark.parametrize(("model_type", "replays"), [("bart", False), ("llama", True), ("qwen3_5", True)])
def test_prepare_allows_a_graph_only_where_positions_are_taken_as_given(model_type, replays):
    assert prepare(tiny_model(model_type)).generate.func.replays is replays


@pytest.mark.parametrize("changes", [{}, {"encoder_layers": 6, "encoder_attention_heads": 2}, {"encoder_layers": 2}])
def test_barts_decoder_is_stored_and_captured_whatever_its_encoders_sizes(changes, device):
    stock, ids = tiny_model("bart", **changes).to(device), torch.randint(3, 128, (1, 24), device=device)
    expected = logits(stock, ids, use_cache=False)[0]
    stock.set_attn_implementation("sparse_kv")
    logits(stock, ids[:, :20], cache := exact_cache(stock))
    step = cache.capture(stock)
    close(torch.cat([step(token) for token in ids[:, 20:].split(1, 1)]), expected[20:], 1e-3)
    assert cache.get_seq_length() == 24


def test_a_model_that_cannot_call_our_attention_is_refused_as_it_loads():
    config = transformers.GPTNeoConfig(hidden_size=32, num_heads=2, num_layers=1, attention_types=[[["global"], 1]])
    with pytest.raises(ValueError, match="model type 'gpt_neo': it does not attend through"):
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sparse_kv")
