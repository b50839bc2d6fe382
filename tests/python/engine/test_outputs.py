"""Each request's outputs, and failures that stay its own."""

import random
import signal
import sys

import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import models
from engines import (
    assert_stock,
    build,
    config_engine,
    drain,
    engine,
    exact_engine,
    forcing,
    greedy,
    outputs,
    prompt,
    run,
    stock_model,
    worker,
)
from saved_files import byte_tokenizer
from sparse_kv import LLM, SparsePolicy, get_context
from sparse_kv.engine.detokenizer import Detokenizer
from sparse_kv.models.recurrent import StateBuffers


def fallback_tokenizer():
    """As SentencePiece's: a BOS, a mark for spaces, and bytes for the characters that it lacks."""
    names = ["<s>", "</s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: i for i, x in enumerate(names)}, [("▁", "a")], byte_fallback=True)
    )
    inner.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    decoders = tokenizers.decoders
    inner.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")


TOKENIZERS = [byte_tokenizer(), fallback_tokenizer()]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    build("llama", vocab_size=262).save_pretrained(folder)
    fallback_tokenizer().save_pretrained(folder)
    return LLM(folder, device="cpu", max_num_seqs=2)


def drain_with_errors(llm):
    finished, errors = {}, []
    while not llm.is_finished():
        try:
            finished.update(llm.step()[0])
        except Exception as error:
            errors.append(error)
            assert len(errors) < 9
    return finished, errors


def test_outputs_report_progress_text_logprobs_and_the_end():
    llm = exact_engine(max_num_batched_tokens=100)
    run(llm, [prompt(250)[:80]], 1)
    seen = outputs(llm, prompt(250), greedy(4, logprobs=2))
    tokens = [token for output in seen for token in output.token_ids]
    assert [(x.computed_tokens, x.finish_reason) for x in seen] == [
        (180, None),
        (250, None),
        (251, None),
        (252, None),
        (253, "length"),
    ]
    assert {(x.prompt_tokens, x.cached_tokens, x.matched_tokens) for x in seen} == {(250, 80, 80)}
    assert "".join(output.text for output in seen) == llm.tokenizer.decode(tokens)
    wanted = models.logits(stock_model(), torch.tensor([prompt(250) + tokens[:-1]]))[0, -4:].log_softmax(-1).topk(2)
    (result,) = llm.generate([prompt(250)], greedy(4, logprobs=2), use_tqdm=False)
    assert [list(each) for each in result["logprobs"]] == wanted.indices.tolist()
    for got in ([list(x.values()) for x in result["logprobs"]], [[p for _, p in x.logprobs[0].top] for x in seen[1:]]):
        torch.testing.assert_close(torch.tensor(got), wanted.values, atol=1e-4, rtol=0)


@given(
    st.sampled_from(TOKENIZERS),
    st.text("ab 口中é🙂", max_size=12),
    st.lists(st.text("ab 口é", min_size=1, max_size=3), max_size=2),
)
def test_text_streams_in_whole_characters_up_to_the_first_stop_string(tokenizer, text, stops):
    ids, detokenizer, pieces = (
        tokenizer.encode(text, add_special_tokens=False),
        Detokenizer(tokenizer, stops, False),
        [],
    )
    for count, token in enumerate(ids, 1):
        pieces.append(detokenizer.add([token], count == len(ids)))
        so_far = tokenizer.decode(ids[:count])
        if ends := [so_far.index(stop) for stop in stops if stop in so_far]:
            assert detokenizer.stop_string and "".join(pieces) == so_far[: min(ends)]
            return
        assert detokenizer.stop_string is None
    assert "".join(pieces) == tokenizer.decode(ids)


@given(st.lists(st.integers(0, 258), min_size=1, max_size=12))
def test_bytes_that_are_not_text_stream_as_they_decode(ids):
    detokenizer = Detokenizer(TOKENIZERS[0], [], False)
    assert "".join(detokenizer.add([x], i == len(ids)) for i, x in enumerate(ids, 1)) == TOKENIZERS[0].decode(ids)


def test_a_stop_string_inside_a_run_of_fallback_bytes_stops_there(llm):
    ids = llm.tokenizer.encode("中中中中口中中</s>", add_special_tokens=False)
    with forcing(llm, ids):
        assert llm.generate(["a"], greedy(99, stop="口"), use_tqdm=False) == [
            {"text": "中中中中", "token_ids": ids[:15]}
        ]


@pytest.mark.parametrize("opening", ["ab", "b中中", "b\ufffd"])
@pytest.mark.parametrize(("stop", "text"), [(None, " ab ab"), (" ab", "")])
def test_an_answer_keeps_the_space_that_it_begins_with(llm, opening, stop, text):
    """A tokenizer like Llama 2's drops the first space of what it decodes."""
    ids = llm.tokenizer.encode(" ab ab</s>", add_special_tokens=False)
    with forcing(llm, ids):
        (result,) = llm.generate([opening], greedy(9, stop=stop), use_tqdm=False)
    assert result == {"text": text, "token_ids": ids[:2] if stop else ids}


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
def test_a_prompt_that_ends_inside_a_character_stays_out_of_the_answer(tokenizer):
    detokenizer = Detokenizer(tokenizer, [], False, tokenizer.encode("ab中", add_special_tokens=False)[:-1])
    assert detokenizer.add(tokenizer.encode("b", add_special_tokens=False), True) == "b"


def test_an_invalid_byte_after_fallback_bytes_spoils_only_itself():
    tokenizer = TOKENIZERS[1]
    ids = tokenizer.convert_tokens_to_ids(["<0xC3>", "<0xA9>", "<0xFF>", "b", "▁a", "<0xC3>"])
    detokenizer = Detokenizer(tokenizer, [], False)
    assert "".join(detokenizer.add([x], i == len(ids)) for i, x in enumerate(ids, 1)) == "é\ufffdb a\ufffd"


def test_a_tokenizer_that_is_written_in_python_streams_too(tmp_path):
    (tmp_path / "vocab.json").write_text('{"<unk>": 0, "big": 1, "bo@@": 2, "x": 3}')
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = transformers.CTRLTokenizer(tmp_path / "vocab.json", tmp_path / "merges.txt")
    detokenizer = Detokenizer(tokenizer, [], True, [1])
    assert "".join(detokenizer.add([x], x == 0) for x in (1, 3, 0)) == " big x"


@pytest.mark.parametrize("text", ["<s>ab", "ab"])
def test_a_prompt_has_one_bos(llm, text):
    fed = []
    with llm.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].tolist())):
        llm.generate([text], greedy(1), use_tqdm=False)
    assert fed == [[[0, 3, 4]]]


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("when", ["prompt", "decode"])
def test_a_request_whose_values_overflow_fails_alone(family, when, device):
    llm, prompts = exact_engine(family, dtype="float16", device=device), [prompt(length) for length in (20, 70, 5)]
    wanted, candidates = run(llm, prompts), [prompt(30, seed) for seed in range(20)]
    used = {each for ids in (*prompts, *wanted) for each in ids}
    pairs = zip(candidates, run(llm, candidates, 1), strict=True)
    ids, token = next((ids, token) for ids, (token,) in pairs if token not in {*used, *ids})
    with torch.no_grad():
        llm.model.get_input_embeddings().weight[token] = torch.inf
    bad = llm.add_request(ids + [token] * (when == "prompt"), greedy(8))
    numbers = [llm.add_request(ids, greedy(8)) for ids in prompts]
    finished, (error,) = drain_with_errors(llm)
    assert isinstance(error, ValueError) and error.request_id == bad and "finite" in str(error)
    assert finished == dict(zip(numbers, wanted, strict=True))


def test_a_policy_that_fails_on_one_request_fails_that_alone():
    class Fussy(SparsePolicy):
        def select_blocks(self, available_blocks, ctx):
            return available_blocks if len(available_blocks) < 2 else 1 / 0

    llm = engine(policy=Fussy())
    good, bad = (llm.add_request(prompt(length), greedy(4)) for length in (300, 600))
    finished, (error,) = drain_with_errors(llm)
    assert isinstance(error, ZeroDivisionError) and error.request_id == bad and list(finished) == [good]
    assert_stock("llama", [prompt(300)], [finished[good]])


def test_a_callback_that_raises_drops_its_own_request():
    llm, streamed = engine(), []
    bad = llm.add_request(prompt(9), greedy(5), on_token=lambda _: 1 / 0)
    good = llm.add_request(prompt(12), greedy(5), on_token=streamed.append)
    finished, (error,) = drain_with_errors(llm)
    assert isinstance(error, ZeroDivisionError) and error.request_id == bad and finished == {good: streamed}
    assert_stock("llama", [prompt(12)], [streamed])
    assert len(streamed) == 5


@pytest.mark.parametrize("failures", [1, 3])
def test_an_error_that_no_request_caused_is_raised_and_drops_none(failures):
    llm, prompts, left = engine(), [prompt(9), prompt(12)], iter(range(failures))
    numbers = [llm.add_request(ids, greedy(3)) for ids in prompts]
    with llm.model.register_forward_hook(lambda *_: None if next(left, None) is None else 1 / 0):
        finished, (error,) = drain_with_errors(llm)
    assert isinstance(error, ZeroDivisionError) and not hasattr(error, "request_id")
    assert_stock("llama", prompts, [finished[number] for number in numbers])


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_sigint_at_random_moments_loses_nothing(family):
    llm, rng = config_engine(family, max_num_batched_tokens=150, num_kvcache_blocks=6, max_num_seqs=3), random.Random(0)
    prompts = [prompt(400, rng.randrange(2))[: rng.randrange(400)] + prompt(9, seed) for seed in range(40)]
    streamed, finished, interrupts = [[] for _ in prompts], {}, 0
    numbers = [llm.add_request(ids, greedy(8), on_token=own.append) for ids, own in zip(prompts, streamed, strict=True)]

    def on_call(frame, event, _):
        nonlocal countdown
        if "sparse_kv" in frame.f_code.co_filename and (countdown := countdown - 1) == 0:
            signal.raise_signal(signal.SIGINT)

    while not llm.is_finished():
        countdown = int(2 ** rng.uniform(0, 13))  # a step makes about a thousand calls
        try:
            sys.setprofile(lambda frame, event, _: event != "return" and on_call(frame, event, _))
            result = llm.step()
            sys.setprofile(None)
            finished.update(result[0])
        except KeyboardInterrupt:
            sys.setprofile(None)
            interrupts += 1
    assert interrupts > 100 and [finished[number] for number in numbers] == streamed
    assert_stock(family, prompts, streamed)
    llm.reset_prefix_cache()
    assert worker(llm).cache.store.native.free_blocks() == 6 and torch.is_grad_enabled()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and not get_context().is_prefill
    assert drain(llm) == {}


def test_a_callback_may_generate_while_generate_runs():
    llm, inner = engine(), []
    llm.add_request(prompt(9), greedy(1), on_token=lambda _: inner.extend(run(llm, [prompt(7)], 9)))
    assert_stock("llama", [prompt(12), prompt(7)], [*run(llm, [prompt(12)], 3), *inner])


def test_a_row_of_padding_does_not_keep_a_failed_requests_state():
    llm = engine("lfm2")
    run(llm, [prompt(70)], 1)
    ((_, sequence),), buffers = worker(llm).sequences.items(), StateBuffers(worker(llm).spec)
    buffers.load([sequence.recurrent, {name: x * torch.nan for name, x in sequence.recurrent.items()}])
    buffers.load([sequence.recurrent, {}])
    assert not any(x.any() for x in buffers.read(2)[1].values())
