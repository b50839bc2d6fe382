"""The reasoning budget, a template from a file, and `ask` on a model that always reasons."""

import json

import pytest
import torch

import engines
from chat.agent_templates import answer_of
from chat.families import SCHEMA, USER, ids_of, new_processor, parse, prepare, prompt_text, tokenizer_of
from chat.test_llm_chat import chat, wanting
from commands import run_command
from server.rig import Script, model_folder
from sparse_kv import load
from sparse_kv.chat.request import ChatRequest
from sparse_kv.engine.engine import Engine

OPENERS = {
    "thinker": "",
    "hermes": "<think>",
    "glm": "\n<think>",
    "one turn": "<|channel>thought",
    "channels": "<|channel|>analysis<|message|>",
    "mistral args": "[THINK]",
}


def ramble(family, constraint, start, count=30):
    """The tokens of a model that writes `start`, and then # wherever it may."""
    ids, (wanted,) = [], ids_of(family, "#")
    for token in [*ids_of(family, start), *[wanted] * count]:
        allowed = constraint.allowed()
        ids.append(token if allowed is None or allowed[token] else int(allowed.argmax()))
        constraint.fork().advance(ids[-1])  # as a draft that is rejected
        constraint.advance(ids[-1])
    return ids


@pytest.mark.parametrize("family", OPENERS)
def test_reasoning_ends_at_the_budget_and_the_answer_goes_on(family):
    ids = ramble(family, prepare(family, reasoning_budget=5).constraint, OPENERS[family])
    assert parse(family, ids)[:2] == ("#" * 5, "#" * 24)


@pytest.mark.parametrize("start", ["Use <think>", "<think>#</think>"])
def test_an_answer_is_not_cut_by_the_budget(start):
    ids = ramble("hermes", prepare("hermes", reasoning_budget=5).constraint, start)
    assert ids == ids_of("hermes", start + "#" * 30)


@pytest.mark.parametrize("family", ["one turn", "channels"])
def test_reasoning_cannot_be_opened_again_past_the_budget(family):
    opener, constraint = OPENERS[family], prepare(family, reasoning_budget=1).constraint
    ramble(family, constraint, opener, 2)
    assert ramble(family, constraint.fork(), opener, 0) != ids_of(family, opener)
    assert ramble(family, constraint, "<|channel|>final<|message|>", 0) == ids_of(family, "<|channel|>final<|message|>")


def test_a_schema_follows_reasoning_that_the_budget_ended():
    constraint = prepare("thinker", reasoning_budget=3, json_schema=SCHEMA).constraint
    assert ramble("thinker", constraint, "", 4) == ids_of("thinker", "###</think>")
    allowed = constraint.allowed()
    assert allowed[ids_of("thinker", "{")].all() and not allowed[ids_of("thinker", "#")].any()


def test_a_budget_of_0_turns_thinking_off():
    assert prompt_text("thinker", reasoning_budget=0) == prompt_text("thinker", thinking=False)


@pytest.mark.parametrize(("asked", "given"), [(None, 4), (2, 2), (9, 4)])
def test_a_request_can_only_lower_the_servers_budget(asked, given):
    processor = new_processor(tokenizer_of("thinker"), reasoning_budget=4)
    constraint = processor.prepare(ChatRequest(USER, reasoning_budget=asked)).constraint
    assert parse("thinker", ramble("thinker", constraint, ""))[0] == "#" * given


def test_load_takes_a_template_and_a_budget(tmp_path):
    (path := tmp_path / "template.jinja").write_text("{{ messages[0].content }}<think>")
    llm = load(model_folder(), device="cpu", context=512, chat_template=path, reasoning_budget=3)
    with llm, wanting(llm, "hermes", "#j%z#j%z"):
        (result,) = chat(llm, USER, engines.greedy(20))
    assert (result["reasoning"], result["text"]) == ("#j%", "z#j%z")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"{{ messages }}\n{% if %}", "line 2"), (b"chatml", "writes `messages`"), (b"\xff", "UTF-8"), (None, "No such")],
)
def test_serve_refuses_a_bad_template_before_it_looks_for_the_model(content, cause, tmp_path, monkeypatch, capsys):
    path = tmp_path / "template.jinja"
    if content is not None:
        path.write_bytes(content)
    code, _, err = run_command(monkeypatch, capsys, "serve", "--model", str(tmp_path), "--chat-template", str(path))
    assert code and cause in err and "template.jinja" in err


@pytest.fixture
def ask(tmp_path, monkeypatch, capsys):
    """Runs `ask` on a model in gpt-oss's format. `script` takes the request's constraint, and returns another."""

    def run(script, *flags):
        def new_request(self, *arguments, constraint, **options):
            return original(self, *arguments, constraint=script(constraint, self.vocab_size), **options)

        original, threads = Engine.new_request, torch.get_num_threads()
        monkeypatch.setattr(Engine, "new_request", new_request)
        (path := tmp_path / "notes.txt").write_text("Paris is in France.")
        model = "--model", model_folder("channels"), "--device", "cpu", "--threads", str(threads)
        return run_command(monkeypatch, capsys, "ask", str(path), "Where?", *model, *flags)[1]

    return run


def test_ask_prints_the_answer_alone(ask):
    ids = ids_of("channels", answer_of("channels", "Let me see.", "In France.", []) + "<|call|>")
    assert ask(lambda inner, size: Script(ids, inner, size)) == "In France.\n"


def test_ask_leaves_half_of_the_tokens_to_the_answer(ask):
    ids = ids_of("channels", OPENERS["channels"])
    out = ask(
        lambda inner, size: Script(ids + ids_of("channels", "#" * 20), inner, size), "--max-new-tokens", "40", "--json"
    )
    answer = json.loads(out)["answers"][0]["answer"]
    assert answer and "#" * 20 not in answer
