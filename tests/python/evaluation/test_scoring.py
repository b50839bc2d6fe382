"""The reference and the engine on the same exchanges, beside transformers' own `generate`."""

import functools

import pytest
import torch

from models import generate, logits
from saved_files import save_byte_models
from sparse_kv.documents.model import DocumentModel
from sparse_kv.evaluation import reference, report, run, tasks
from sparse_kv.evaluation.readings import Readings
from sparse_kv.evaluation.settings import SELECTORS, settings_for
from sparse_kv.evaluation.subject import Subject
from sparse_kv.evaluation.trials import Predictions, Trial

FAMILIES = ["llama", "gemma2", "qwen3_5_text"]  # with a mask between questions; with a window; with a recurrent state
LENGTH = 300


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    save_byte_models(folder := tmp_path_factory.mktemp("models"), FAMILIES, 2000)
    return functools.cache(
        lambda family, device="cpu": DocumentModel(str(folder / family), device=device, threads=1, dtype="float32")
    )


def trial_for(model, turns=0):
    values = {"ab": "12", "cd": "345", "efg": "6"}
    questions = [tasks.lookups("keys", "n", values, asked) for asked in (["ab"], ["efg", "cd"], ["cd"])]
    ids = torch.randint(200, (LENGTH + 9,)).tolist()
    document = tasks.Haystack(ids[:LENGTH], questions, {}, ids[LENGTH:])
    return Trial.of(model.chat, document, tasks.make_turns(model.chat, document, turns, 0))


def scores(model, trial, setting, parallel=1):
    dense = run.score_reference(model, [trial], 5, 0, Readings(), lambda _: None)
    return report.summarize([dense, run.score_setting(model, setting, [trial], Readings(), lambda _: None, parallel)])[
        1
    ]


def assert_stock(weights, trial, responses):
    for exchange, response in zip(trial.exchanges, responses, strict=True):
        prompt = torch.tensor([trial.context + exchange.prompt], device=weights.device)
        whole = torch.cat([prompt, prompt.new_tensor([exchange.forced[:-1]])], 1)
        expected = logits(weights, whole)[0, prompt.shape[1] :].log_softmax(-1).cpu()
        ids, logprobs = response.predictions
        assert torch.allclose(logprobs, expected.gather(1, ids), atol=1e-3) and ids[:, 0].equal(expected.argmax(1))
        if exchange.answer_tokens:
            written = generate(weights, prompt, count=exchange.answer_tokens, eos_token_id=257)[0, prompt.shape[1] :]
            assert response.answer == written[written != 257].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_responds_as_if_each_question_were_alone(family, model_of, device, monkeypatch):
    monkeypatch.setattr(reference, "CHUNK", 100)
    model = model_of(family, device)
    trial, own = trial_for(model), reference.Reference(model)
    own.read(trial.context)
    assert_stock(own.weights, trial, own.respond(trial.exchanges))


@pytest.mark.gpu
def test_a_reference_whose_cache_does_not_fit_on_the_gpu_responds_alike(model_of, monkeypatch):
    monkeypatch.setattr(reference, "CACHE_COPIES", 1e12)
    model = model_of("llama", "cuda")
    trial, own = trial_for(model), reference.Reference(model)
    own.read(trial.context)
    assert own._cache.offloading
    assert_stock(own.weights, trial, own.respond(trial.exchanges))


@pytest.mark.parametrize(("family", "turns", "parallel"), [("llama", 0, 1), ("llama", 2, 3), ("qwen3_5_text", 0, 2)])
def test_the_engine_with_an_exact_cache_scores_as_the_reference(family, turns, parallel, model_of, device):
    model = model_of(family, device)
    row = scores(model, trial_for(model, turns), *settings_for(LENGTH, [], [], "Q8_0", ["FP32"]), parallel)
    assert abs(row["kl"]["all"]) < 1e-6 and row["top1"]["all"] == row["free"]["verbatim"] == 1


def test_every_forced_token_is_scored_through_the_selection(model_of, device):
    model = model_of("llama", device)
    run.score_reference(model, [trial := trial_for(model)], 0, 0, Readings(), lambda _: None)
    (setting,) = settings_for(LENGTH, ["WINDOW"], ["16"], "FP32", [])
    subject = Subject(model, setting, trial.max_tokens)
    subject.read(trial, Readings(), lambda _: None)
    for dense, ours in zip(trial.reference, subject.respond(trial.exchanges), strict=True):
        assert dense.predictions.kl_to(ours.predictions).min() > 1e-3
    subject.engine.close()


def test_a_kept_reading_is_loaded_and_a_damaged_one_is_made_again(model_of, tmp_path, caplog):
    model, (setting,) = model_of("llama"), settings_for(LENGTH, ["SKETCH"], ["100"], "Q8_0", [])

    def scored():
        torch.manual_seed(0)
        trial, readings, read = trial_for(model), Readings(tmp_path), []
        dense = run.score_reference(model, [trial], 5, 0, readings, lambda _: None)
        handle = torch.nn.modules.module.register_module_forward_pre_hook(
            lambda module, inputs: read.append(inputs[0].numel()) if isinstance(module, torch.nn.Embedding) else None
        )
        with handle:
            rows = report.summarize([dense, run.score_setting(model, setting, [trial], readings, lambda _: None)])
        return rows, LENGTH in read

    (first, read_first), (second, read_second) = scored(), scored()
    assert (read_first, read_second) == (True, False) and not caplog.text
    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes()[:-100])
    assert scored() == (first, True) and first == second and caplog.text.count("read again") == 2


def test_kl_over_the_likeliest_tokens_is_a_close_lower_bound():
    dense = -1.5 * torch.arange(1.0, 20_001).log() + torch.randn(50, 20_000)  # a tail as heavy as that of prose
    ours = dense + 0.15 * torch.randn_like(dense)
    p, q = (x.double().log_softmax(-1) for x in (dense, ours))
    exact, got = (p.exp() * (p - q)).sum(1), Predictions.of(dense).kl_to(Predictions.of(ours))
    assert (got < exact + 1e-6).all() and got.sum() > 0.9 * exact.sum()


@pytest.mark.parametrize("selector", SELECTORS)
def test_every_selector_has_room_for_the_document_and_a_whole_budget_is_dense(selector, model_of):
    model = model_of("llama")
    (setting,) = settings_for(LENGTH, [selector], ["1000"], "FP32", [])
    assert abs(scores(model, trial_for(model), setting)["kl"]["all"]) < 1e-5
