"""SamplingParams: how tokens are drawn, and when a request ends."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import models
from engines import engine, exact_engine, greedy, prompt, run, stock_model
from sparse_kv import SamplingParams
from sparse_kv.engine.sampler import sample
from sparse_kv.engine.sampling import SamplingMetadata

CHANCES = torch.tensor([0.1, 0.5, 0.0, 0.15, 0.25])


@pytest.fixture(scope="module")
def llm():
    return engine()


def generate(llm, params, ids=None):
    return llm.generate([ids or prompt(9)], params, use_tqdm=False)[0]


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (1, 1, CHANCES),
        (0.5, 1, CHANCES**2),
        (1, 0.7, [0, 2, 0, 0, 1]),
        (1, 1e-9, [0, 1, 0, 0, 0]),
        (1e-320, 1, [0, 1, 0, 0, 0]),
    ],
)
def test_even_draws_give_each_token_its_share(temperature, top_p, weights, device):
    draws = [SamplingMetadata(SamplingParams(temperature, top_p=top_p), i / 200) for i in range(200)]
    samples = sample(CHANCES.log().expand(200, -1).to(device), draws)
    shares = torch.tensor([each.token_id for each in samples]).bincount(minlength=5) / 200
    weights = torch.as_tensor(weights)
    assert (shares - weights / weights.sum()).abs().max() < 0.006 and not shares[weights == 0].any()


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_raise(llm, temperature):
    def spoil(module, inputs, logits):
        return logits.index_fill(-1, torch.tensor(1), torch.nan)

    with llm.model.lm_head.register_forward_hook(spoil), pytest.raises(ValueError, match="not finite"):
        generate(llm, SamplingParams(temperature))


def test_a_seed_fixes_the_answer_whatever_else_runs(llm):
    seeded = [SamplingParams(max_tokens=12, seed=seed) for seed in (1, 2, None, None, 1)]
    answers = [tuple(output["token_ids"]) for output in llm.generate([prompt(9)] * 5, seeded, use_tqdm=False)]
    assert len(set(answers)) == 4 and answers[0] == answers[4] == tuple(generate(llm, seeded[0])["token_ids"])
    for narrow in (SamplingParams(max_tokens=12, top_p=1e-6), SamplingParams(1e-6, 12)):
        assert generate(llm, narrow) == generate(llm, greedy(12))


def test_text_goes_in_and_out_and_ends_before_a_stop_string(llm, capsys):
    whole = generate(llm, greedy(12))
    assert llm.generate([llm.tokenizer.decode(prompt(9))], greedy(12)) == [whole]
    assert "1/1" in capsys.readouterr().err
    assert whole["text"] == llm.tokenizer.decode(whole["token_ids"]) and len(whole["text"]) == 12
    for stop in (whole["text"][5:8], ["never", whole["text"][9:], whole["text"][5:8]]):
        assert generate(llm, greedy(12, stop=stop)) == {"text": whole["text"][:5], "token_ids": whole["token_ids"][:8]}
    assert capsys.readouterr() == ("", "")


def test_eos_ends_a_request_unless_it_is_ignored(llm):
    whole = generate(llm, greedy(12))
    end = whole["token_ids"].index(eos := whole["token_ids"][4])
    ending = engine(eos=eos)
    assert generate(ending, greedy(12)) == {"text": whole["text"][:end], "token_ids": whole["token_ids"][: end + 1]}
    assert generate(ending, greedy(12, ignore_eos=True)) == whole


def test_a_folder_without_a_tokenizer_takes_only_token_ids():
    llm = engine("qwen3")
    assert llm.tokenizer is None and len(run(llm, [torch.tensor(prompt(4))], 2)[0]) == 2
    for text, params in (("text", None), ([1], greedy(1, stop="x"))):
        with pytest.raises(ValueError, match="no tokenizer"):
            llm.add_request(text, params)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "1"),
        ("max_tokens", 0),
        ("top_p", 0),
        ("top_p", 1.1),
        ("stop", ""),
        ("stop", [1]),
        ("seed", 0.5),
        ("ignore_eos", "no"),
        ("top_k", -2),
        ("min_p", 1.5),
        ("repetition_penalty", 0),
        ("presence_penalty", 3),
        ("frequency_penalty", "1"),
        ("logprobs", True),
    ],
)
def test_bad_sampling_params_are_refused_by_name(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} is"):
        SamplingParams(**{name: value})


@given(
    st.lists(
        st.fixed_dictionaries(
            {
                "temperature": st.sampled_from([0.5, 1.0, 2.0]),
                "top_k": st.sampled_from([0, -1, 1, 5, 99]),
                "top_p": st.sampled_from([1.0, 0.8, 0.3]),
                "min_p": st.sampled_from([0.0, 0.2]),
                "repetition_penalty": st.sampled_from([1.0, 1.5, 0.7]),
                "presence_penalty": st.sampled_from([0.0, 1.0]),
                "frequency_penalty": st.sampled_from([0.0, -0.5]),
            }
        ),
        min_size=1,
        max_size=4,
    )
)
def test_a_batch_draws_what_transformers_processors_give_each_row(rows):
    logits, uniforms, asked, counts = (
        torch.randn(len(rows), 30),
        torch.rand(len(rows)).tolist(),
        [1, 2, 3],
        {3: 2, 9: 1},
    )
    metadata, wanted = [], []
    for fields, scores, uniform in zip(rows, logits.double()[:, None], uniforms, strict=True):
        params, ids = SamplingParams(**fields), torch.tensor([[*asked, *counts]])
        metadata.append(SamplingMetadata(params, uniform, counts, np.array(asked)))
        scores = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(ids, scores.clone())
        for token, count in counts.items():
            scores[0, token] -= params.presence_penalty + count * params.frequency_penalty
        for processor in (  # in vLLM's order
            transformers.TemperatureLogitsWarper(params.temperature),
            transformers.MinPLogitsWarper(params.min_p),
            transformers.TopKLogitsWarper(params.top_k if params.top_k > 0 else 30),
            transformers.TopPLogitsWarper(params.top_p),
        ):
            scores = processor(ids, scores)
        wanted.append(int((scores[0].softmax(-1).cumsum(0) <= uniform).sum()))
    assert [each.token_id for each in sample(logits, metadata)] == wanted


def test_penalties_follow_a_request_through_the_engine(device):
    llm, ids = exact_engine(device=device), prompt(200)
    wanted = models.generate(stock_model(), torch.tensor([ids]), count=40, repetition_penalty=3.0)[0, 200:].tolist()
    params = [
        greedy(40, repetition_penalty=3.0),
        greedy(40),
        greedy(40, frequency_penalty=2),
        SamplingParams(1, 40, top_k=1),
    ]
    penalized, plain, varied, top = (x["token_ids"] for x in llm.generate([ids] * 4, params, use_tqdm=False))
    assert penalized == wanted != plain == top and len(set(varied)) > len(set(plain))
