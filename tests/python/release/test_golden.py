"""The files that release c55cefb saved still load, and continue as they did then."""

import json

import pytest
import torch

from commands import run_command
from models import logits
from release import golden
from saved_files import contents, forge
from sparse_kv import SparseCache

# Logits have a spread of about 1. Instruction sets differ by under 1e-4, and the rest is room for a new token's
# quantized values to round the other way.
TOLERANCE = 0.005


def continued(name, continuation, device="cpu", path=None, tokens_from=None):
    """The logits after a load, along the tokens that the release chose on `tokens_from`, or else on `device`."""
    model, (prompt, budget) = golden.build_model(name, device=device), golden.CONTINUATIONS[continuation]
    options = {} if budget == golden.BUDGET and name != "index" else {"budget": budget}  # the file's own, if it can be
    cache = SparseCache.load(path or golden.cache_path(name), model, **options)
    assert torch.equal(cache.token_ids.cpu(), golden.saved_ids(name))
    assert cache.get_seq_length() == cache.token_ids.shape[1] > 256
    chosen = golden.expected_ids(name, continuation, tokens_from or device)
    return torch.cat([logits(model, ids.to(device), cache) for ids in [prompt, *chosen[:, :-1].split(1, 1)]], 1).cpu()


def assert_within(tolerance, got, expected):
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("continuation", golden.CONTINUATIONS)
@pytest.mark.parametrize("name", golden.CASES)
def test_a_file_continues_as_in_the_release(name, continuation, isa):
    assert_within(TOLERANCE, continued(name, continuation), golden.expected(name, continuation))


@pytest.mark.parametrize("name", [name for name, case in golden.CASES.items() if not case.decoded])
def test_a_file_continues_as_the_unmodified_model(name):
    ids = [golden.saved_ids(name), golden.prompt_ids("dense"), golden.expected_ids(name, "dense")[:, :-1]]
    stock = logits(golden.build_model(name, "eager"), torch.cat(ids, 1))[:, ids[0].shape[1] :]
    assert_within(0.4 if golden.CASES[name].kv_type == "Q4_0" else 0.05, continued(name, "dense"), stock)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("lfm2", "state.2.conv.0"),
        ("qwen3_5", "state.2.conv.0"),
        ("qwen3_5", "state.2.recurrent.0"),
        ("gemma3", "0.0.rows"),
        ("gemma3", "0.1.summaries"),
        ("q4_0", "0.1.exact_sink"),
        ("q4_0", "0.1.exact_recent"),
    ],
)
def test_a_wrong_state_is_beyond_the_tolerance(name, tensor, tmp_path):
    metadata, tensors = contents(golden.cache_path(name))
    path = forge(tmp_path / "a.skv", metadata, tensors | {tensor: torch.zeros_like(tensors[tensor])})
    assert (continued(name, "sparse", path=path) - golden.expected(name, "sparse")).abs().max() > 10 * TOLERANCE


def test_the_gpu_file_continues_on_the_cpu_as_on_the_gpu():
    """Dense only: the two devices round differently, which can tip a selection."""
    assert {"0.1.gpu_sink", "0.1.gpu_recent", "0.1.gpu_sketch"} <= contents(golden.cache_path("gpu"))[1].keys()
    assert_within(0.05, continued("gpu", "dense", tokens_from="cuda"), golden.expected("gpu", "dense", "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("continuation", golden.CONTINUATIONS)
def test_the_gpu_file_continues_on_the_gpu_as_in_the_release(continuation):
    assert_within(TOLERANCE, continued("gpu", continuation, "cuda"), golden.expected("gpu", continuation, "cuda"))


def test_ask_answers_from_an_index_as_in_the_release(monkeypatch, capsys, tmp_path, isa):
    arguments = golden.ask_arguments(golden.cache_path("index"), golden.save_model("index", tmp_path))
    code, out, err = run_command(monkeypatch, capsys, *arguments)
    assert not code, err
    report, release = json.loads(out), golden.expected_answers()
    assert report.keys() >= set(release["keys"])
    assert report["document_tokens"] == release["document_tokens"]
    for got, expected in zip(report["answers"], release["answers"], strict=True):
        assert {key: got[key] for key in expected} == expected
