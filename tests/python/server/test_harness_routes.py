"""What harnesses and gateways use: echoed log-probabilities, lists of prompts, token routes, names and salts."""

import copy
import json

import pytest
import torch
import transformers

from commands import run_command
from server.rig import model_folder, prose, running, until
from server.shapes import APIS, CHAT, COMPLETIONS, TOOLS, ask, body, refusal, streamed, whole


@pytest.fixture(scope="module")
def exact():
    with running(kv_type="FP32", budget="dense", max_num_seqs=4) as server:
        yield server


def stock_logprobs(ids, family="llama"):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder(family=family))
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)


def assert_stock_scores(columns, ids, family="llama"):
    wanted = stock_logprobs(ids, family)
    assert columns["token_logprobs"][0] is None and columns["top_logprobs"][0] is None
    own = wanted[range(len(ids) - 1), ids[1:]].tolist()
    assert columns["token_logprobs"][1:] == pytest.approx(own, abs=1e-3)
    assert [max(x.values()) for x in columns["top_logprobs"][1:]] == pytest.approx(wanted.amax(1).tolist(), abs=1e-3)


def test_echo_scores_each_prompt_of_a_list_as_the_stock_model_even_if_it_is_cached(exact):
    prompts = [exact.engine.tokenizer.encode(prose(length, 1)) for length in (300, 1, 129, 2, 128)]
    ask(exact, COMPLETIONS, prompts[0], 1)
    exact.engine.steps.clear()
    reply = exact.json(COMPLETIONS, body(COMPLETIONS, prompts, 0, echo=True, logprobs=1))
    for index, (choice, ids) in enumerate(zip(reply["choices"], prompts, strict=True)):
        assert (choice["index"], choice["text"]) == (index, exact.engine.tokenizer.decode(ids))
        assert_stock_scores(choice["logprobs"], ids)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (560, 0)
    assert max(sum(len(x.prompt_logprobs) for x in step) for step in exact.engine.steps) == 128


def test_a_hybrids_prompt_is_scored_whole_across_a_preemption():
    with running(family="lfm2", kv_type="FP32", budget="dense", max_num_seqs=1) as server:
        server.engine.scheduler.turn_steps, prompts = 1, [server.engine.tokenizer.encode(prose(300, n)) for n in (0, 1)]
        with server.held():
            scoring = [body(COMPLETIONS, ids, 0, echo=True, logprobs=1, stream=True) for ids in prompts]
            streams = [server.send(COMPLETIONS, each).getresponse() for each in scoring]
        for stream, ids in zip(streams, prompts, strict=True):
            choices = [json.loads(line[6:])["choices"][0] for line in stream if line.startswith(b"data: {")]
            assert_stock_scores(next(x["logprobs"] for x in choices if x["logprobs"]), ids, "lfm2")
        assert [step[0].request_id for step in server.engine.steps][-4:] == [0, 1, 0, 1]


def test_an_echo_has_offsets_and_ends_with_the_generated_token_even_if_that_ends_the_answer(server):
    server.says(" dog")
    (choice,) = server.json(COMPLETIONS, body(COMPLETIONS, "The quick fox", echo=True, logprobs=0))["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("The quick fox dog", "stop")
    assert choice["logprobs"]["tokens"] == ["The", " quick", " fox", " dog", "<|im_end|>"]
    assert choice["logprobs"]["text_offset"] == [0, 3, 9, 13, 17]
    assert ask(server, COMPLETIONS, "The quick fox", echo=True, stream=True).text == "The quick fox dog"


def test_a_list_gets_each_prompts_own_answer_streamed_or_not_and_leaves_half_the_batch(exact):
    texts = [prose(20, seed) for seed in range(5)]
    alone = [ask(exact, COMPLETIONS, text, 4).text for text in texts]
    exact.engine.steps.clear()
    reply = whole(exact, COMPLETIONS, body(COMPLETIONS, texts, 4))
    *chunks, last = streamed(exact, COMPLETIONS, body(COMPLETIONS, texts, 4, stream_options={"include_usage": True}))
    parts = [chunk["choices"][0] for chunk in chunks]
    assert ["".join(x["text"] for x in parts if x["index"] == index) for index in range(5)] == alone
    assert [x["text"] for x in reply["choices"]] == alone and last["usage"] == reply["usage"]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (100, 20)
    assert max(len({output.request_id for output in step}) for step in exact.engine.steps) == 2


def test_a_list_ends_when_its_client_leaves(server):
    before = server.ended("cancelled")
    with server.held():
        server.send(COMPLETIONS, body(COMPLETIONS, ["a"] * 100, stream=True)).getresponse().close()
        until(lambda: server.ended("cancelled") == before + 16)
    until(lambda: not server.engine.has_work)
    assert len(server.engine.steps) <= 1


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (COMPLETIONS, {"prompt": ["a"] * 2049}, "at most 2048"),
        (COMPLETIONS, {"prompt": [[5] * 4000] * 263}, "send it in parts"),
        (COMPLETIONS, {"prompt": ["a", ""]}, "prompt is empty"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"prompt": "a", "cache_salt": ""}, "cache_salt"),
        ("/tokenize", {}, "either prompt or messages"),
        ("/tokenize", {"messages": [{"role": "user", "content": "a"}], "add_special_tokens": True}, "add_special"),
        ("/detokenize", {"tokens": [-1]}, "needs ids from 0"),
        ("/detokenize", {"tokens": [5] * 8193}, "send it in parts"),
    ],
)
def test_bad_input_is_refused_with_its_cause(server, path, fields, message):
    assert message in refusal(server, path, fields)["message"]


def test_tokenize_and_detokenize_agree_with_the_tokenizer_and_with_a_chat(server):
    tokenizer, text, turns = server.engine.tokenizer, "The café<|im_end|> 你好", [{"role": "user", "content": "Hi"}]
    ids, names = tokenizer.encode(text), tokenizer.tokenize(text)
    wanted = {"count": len(ids), "max_model_len": 4096, "tokens": ids, "token_strs": names}
    assert server.json("/tokenize", {"prompt": text, "return_token_strs": True}) == wanted
    assert server.json("/detokenize", {"model": "any", "tokens": ids}) == {"prompt": text}
    chat = server.json("/tokenize", {"messages": turns, "tools": TOOLS[CHAT]})
    assert chat["count"] == ask(server, CHAT, turns, 1, tools=TOOLS[CHAT]).prompt
    assert tokenizer.decode(chat["tokens"]) == server.engine.prompt


def test_tokenize_adds_a_bos_unless_told_not_to(server, monkeypatch):
    monkeypatch.setattr(server.engine, "tokenizer", copy.deepcopy(server.engine.tokenizer))
    server.engine.tokenizer.bos_token = "<|pad|>"
    monkeypatch.setattr(server.service.chat, "_bos", [bos := server.engine.tokenizer.bos_token_id])
    for text, add, count in [("a", None, 1), ("a", False, 0), ("<|pad|>a", False, 1), ("<|pad|>a", True, 1)]:
        assert server.json("/tokenize", {"prompt": text, "add_special_tokens": add})["tokens"].count(bos) == count


def test_a_model_is_found_by_its_id(server):
    (listed,) = server.json("/v1/models")["data"]
    assert server.json(f"/v1/models/{listed['id']}") == listed
    assert refusal(server, "/v1/models/other", None, 404)["code"] == "model_not_found"


@pytest.mark.parametrize("path", APIS)
def test_a_salt_shares_prefixes_only_with_itself(server, path):
    text = prose(100)
    answers = [ask(server, path, text, 2, cache_salt=salt) for salt in ("a", None, "b", "a")]
    assert [answer.cached for answer in answers] == [0, 0, 0, answers[0].prompt - 1]


def test_an_index_is_shared_under_any_salt_and_its_questions_are_not(monkeypatch, capsys, tmp_path):
    (tmp_path / "a.txt").write_text(prose(300))
    options = ["-o", tmp_path / "notes.skv", "--model", model_folder(), "--device", "cpu"]
    assert run_command(monkeypatch, capsys, "index", tmp_path / "a.txt", *options)[0] == 0
    with running(indexes={"notes": tmp_path / "notes.skv"}) as server:
        question, length = prose(100), 4096 - server.json("/v1/models/notes")["max_model_len"]
        answers = [ask(server, CHAT, question, 1, model="notes", cache_salt=salt) for salt in "aba"]
    assert [answer.cached for answer in answers] == [length, length, answers[0].prompt - 1] and length >= 300
    status, _, error = run_command(monkeypatch, capsys, "serve", "--load", options[1], "--served-model-name", "notes")
    assert status == 1 and "--served-model-name is 'notes'" in error
