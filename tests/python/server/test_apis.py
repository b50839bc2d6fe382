"""Each API's fields, events and errors."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers

from server.rig import model_folder, prose, running
from server.shapes import (
    APIS,
    CHAT,
    CHATS,
    COMPLETIONS,
    FUNCTION,
    MESSAGES,
    RESPONSES,
    TOOLS,
    ask,
    body,
    call_text,
    refusal,
    streamed,
    whole,
)

both_ways = pytest.mark.parametrize("stream", [False, True])
TWO_CALLS = f"{call_text('a')}\n{call_text('b')}"
CALLS = [("write", {"text": "a"}), ("write", {"text": "b"})]
CHOICE = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
FORMATS = {
    CHAT: {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": CHOICE}}},
    RESPONSES: {"text": {"format": {"type": "json_schema", "name": "n", "schema": CHOICE}}},
    MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": CHOICE}}},
}


@pytest.fixture(scope="module")
def xml():
    """Its prompt ends in <think>, and its context is short."""
    with running("xml", max_model_len=512) as server:
        yield server


@pytest.fixture(scope="module")
def stock():
    return transformers.AutoModelForCausalLM.from_pretrained(model_folder())


@both_ways
@pytest.mark.parametrize("path", APIS)
def test_a_greedy_answer_and_its_usage_are_the_stock_models(server, stock, path, stream):
    text, tokenizer = prose(200, seed=1), server.engine.tokenizer
    rendered = tokenizer.apply_chat_template(body(CHAT, text)["messages"], add_generation_prompt=True, tokenize=False)
    ids = tokenizer.encode(text if path == COMPLETIONS else rendered)
    expected = stock.generate(torch.tensor([ids]), max_new_tokens=6)[0, len(ids) :]
    answer = ask(server, path, text, 6, stream)
    assert answer.text.strip("\ufffd") == tokenizer.decode(expected).strip("\ufffd") != ""
    assert (answer.ending, answer.prompt, answer.output) == ("length", len(ids), 6)
    assert ask(server, path, text, 6, stream).cached == len(ids) - 1


@both_ways
@pytest.mark.parametrize("path", CHATS)
def test_reasoning_text_and_calls_are_kept_apart(server, path, stream):
    server.says(f"<think>\nWhy not.\n</think>\n\nCafé 口\n{TWO_CALLS}")
    assert ask(server, path, stream=stream, tools=TOOLS[path])[:4] == ("Café 口", "Why not.", CALLS, "tool_calls")


def test_the_sdks_stream_helpers_assemble_two_calls_of_one_tool(server):
    server.says(f"Sure.\n{TWO_CALLS}")
    with server.openai.chat.completions.stream(**body(CHAT, tools=TOOLS[CHAT])) as stream:
        (choice,) = stream.get_final_completion().choices
    calls = choice.message.tool_calls
    assert [(call.index, call.function.name) for call in calls] == [(0, "write"), (1, "write")]
    assert choice.finish_reason == "tool_calls" and len({call.id for call in calls}) == 2
    with server.openai.responses.stream(**body(RESPONSES, tools=TOOLS[RESPONSES])) as stream:
        response = stream.get_final_response()
    assert (response.output_text, [(x.name, json.loads(x.arguments)) for x in response.output[1:]]) == ("Sure.", CALLS)
    with server.anthropic.messages.stream(**body(MESSAGES, tools=TOOLS[MESSAGES])) as stream:
        message = stream.get_final_message()
    assert (message.content[0].text, [(x.name, x.input) for x in message.content[1:]]) == ("Sure.", CALLS)


def test_a_call_cut_off_at_any_token_ends_in_length_and_is_not_given(server):
    server.says(call_text("a"))
    for limit in range(1, len(server.engine.tokenizer.encode(call_text("a")))):
        path = CHATS[limit % 3]
        assert ask(server, path, "Hi", limit, limit % 2, tools=TOOLS[path])[:4] == ("", "", [], "length")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"tool_choice": "required", "parallel_tool_calls": False}),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "pick"}}}),
        (RESPONSES, {"tool_choice": {"type": "function", "name": "pick"}}),
        (MESSAGES, {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "pick"}}),
    ],
)
def test_tool_choice_makes_random_weights_call_once(server, path, fields):
    function = {"name": "pick", "parameters": CHOICE}
    tool = {CHAT: {"function": function}, RESPONSES: function, MESSAGES: {"name": "pick", "input_schema": CHOICE}}[path]
    server.says("<tool_call>", end="")
    answer = ask(server, path, tools=[tool | ({} if path == MESSAGES else {"type": "function"})], **fields)
    assert answer.calls in ([("pick", {"n": 1})], [("pick", {"n": 2})]) and answer.ending == "tool_calls"


@pytest.mark.parametrize("path", CHATS)
def test_a_schema_follows_free_reasoning_when_the_template_ends_in_think(xml, path):
    xml.says("not { json\n</think>", end="")
    answer = ask(xml, path, **FORMATS[path])
    assert answer.reasoning == "not { json" and json.loads(answer.text) in ({"n": 1}, {"n": 2})


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"reasoning_effort": "none"}),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}),
        (RESPONSES, {"reasoning": {"effort": "none"}}),
        (MESSAGES, {"thinking": {"type": "disabled"}}),
    ],
)
def test_reasoning_can_be_turned_off(xml, path, fields):
    xml.says("Hi")
    assert ask(xml, path, **fields)[:2] == ("Hi", "") and xml.engine.prompt.endswith("</think>\n\n")


def test_json_mode_gives_an_object(xml):
    xml.engine.script = ""
    answer = ask(xml, CHAT, limit=3, reasoning_effort="none", response_format={"type": "json_object"})
    assert answer.text.lstrip().startswith("{")


@pytest.mark.parametrize("value", ["\t\tpass\n", "007"])
@pytest.mark.parametrize("path", CHATS)
def test_xml_arguments_are_exact(xml, path, value):
    xml.says(
        f"</think><tool_call>\n<function=write>\n<parameter=text>\n{value}\n</parameter>\n</function>\n</tool_call>"
    )
    assert ask(xml, path, stream=True, tools=TOOLS[path]).calls == [("write", {"text": value})]


@both_ways
@pytest.mark.parametrize("length", [600, 60000])
@pytest.mark.parametrize("path", APIS)
def test_a_prompt_past_the_limit_is_refused_in_the_words_that_clients_compact_on(xml, path, length, stream):
    error = refusal(xml, path, body(path, prose(length), stream=stream))
    assert (
        error["message"].startswith("prompt is too long: ")
        if path == MESSAGES
        else error["code"] == "context_length_exceeded"
    )
    assert "512" in error["message"]


@pytest.mark.parametrize("limit", [32000, None])
def test_max_tokens_is_a_cap_within_the_context(xml, limit):
    xml.engine.script = ""
    answer = ask(xml, CHAT, prose(400), limit, ignore_eos=True)
    assert (answer.prompt + answer.output, answer.ending) == (512, "length")


@both_ways
@pytest.mark.parametrize(("path", "field"), [(CHAT, "stop"), (COMPLETIONS, "stop"), (MESSAGES, "stop_sequences")])
def test_a_stop_string_ends_the_text_before_it(server, path, field, stream):
    server.says("one 口 two")
    assert ask(server, path, stream=stream, **{field: ["口 t"]})[:4] == ("one ", "", [], "stop")


def test_messages_names_the_stop_sequence_and_continues_an_assistants_text(server):
    server.says(" is 7. More")
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "The answer"}]
    reply = whole(server, MESSAGES, body(MESSAGES, turns, stop_sequences=["."]))
    assert (reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]) == (
        " is 7",
        "stop_sequence",
        ".",
    )
    assert server.engine.prompt.endswith("assistant\nThe answer")


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_the_usage_chunk_comes_only_when_asked_for(server, path):
    *chunks, last = streamed(server, path, body(path, limit=3, stream_options={"include_usage": True}))
    assert last["choices"] == [] and last["usage"]["completion_tokens"] == 3 and all(x["choices"] for x in chunks)
    assert all(x["choices"] and "usage" not in x for x in streamed(server, path, body(path, limit=3)))


@pytest.fixture
def unquantized():
    with running(kv_type="FP32") as server:
        yield server


def test_logprobs_are_the_stock_models_in_each_apis_shape(unquantized, stock):
    server = unquantized
    chat = whole(server, CHAT, body(CHAT, limit=4, logprobs=True, top_logprobs=2))["choices"][0]["logprobs"]["content"]
    prompt = server.engine.tokenizer.encode(server.engine.prompt)
    scores = stock.generate(torch.tensor([prompt]), max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    expected = torch.cat(scores.logits).log_softmax(-1).topk(2).values
    torch.testing.assert_close(
        torch.tensor([[x["logprob"] for x in one["top_logprobs"]] for one in chat]), expected, atol=1e-3, rtol=0
    )
    chunks = streamed(server, CHAT, body(CHAT, limit=4, logprobs=True))
    tokens = [x["bytes"] for chunk in chunks for x in (chunk["choices"][0]["logprobs"] or {}).get("content", ())]
    assert tokens == [x["bytes"] for x in chat]
    columns = whole(server, COMPLETIONS, body(COMPLETIONS, [prompt], 4, logprobs=2))["choices"][0]["logprobs"]
    assert columns["token_logprobs"] == pytest.approx(expected[:, 0].tolist(), abs=1e-3)

    server.says("The 口")
    (item,) = whole(server, RESPONSES, body(RESPONSES, include=["message.output_text.logprobs"]))["output"]
    assert b"".join(bytes(x["bytes"]) for x in item["content"][0]["logprobs"]).decode() == "The 口"


def test_sampling_fields_reach_the_engine_and_a_seed_repeats(server):
    fields = {"temperature": 0.9, "top_p": 0.8, "top_k": 50, "min_p": 0.01, "seed": 3, "repetition_penalty": 1.1}
    fields |= {"presence_penalty": 0.2, "frequency_penalty": 0.3}
    first, again, other = (ask(server, CHAT, limit=8, **fields | {"seed": seed}).text for seed in (4, 4, 3))
    assert first == again != other and {name: getattr(server.engine.params, name) for name in fields} == fields
    assert ask(server, CHAT, limit=8, temperature=2, top_p=0).text == ask(server, CHAT, limit=8).text


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (CHAT, "n", 2),
        (CHAT, "logit_bias", {"5": 10}),
        (CHAT, "modalities", ["audio"]),
        (CHAT, "functions", [FUNCTION]),
        (CHAT, "web_search_options", {}),
        (CHAT, "guided_regex", "a+"),
        (CHAT, "top_logprobs", 2),
        (CHAT, "temperature", -1),
        (CHAT, "temperature", "hot"),
        (CHAT, "max_tokens", 0),
        (CHAT, "stop", ["x"] * 65),
        (CHAT, "response_format", {"type": "json_schema"}),
        (CHAT, "messages", []),
        (CHAT, "echo", True),
        (COMPLETIONS, "suffix", "end"),
        (COMPLETIONS, "prompt", ["a", 5]),
        (COMPLETIONS, "prompt", [10**30]),
        (COMPLETIONS, "prompt", ""),
        (RESPONSES, "previous_response_id", "resp_1"),
        (RESPONSES, "background", True),
        (RESPONSES, "input", [{"type": "item_reference", "id": "msg_1"}]),
        (RESPONSES, "tool_choice", {"type": "web_search"}),
        (MESSAGES, "mcp_servers", [{"name": "a"}]),
        (MESSAGES, "tools", [{"type": "web_search_20250305", "name": "web_search"}]),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(server, path, field, value):
    assert field in refusal(server, path, body(path) | {field: value})["message"]


@pytest.mark.parametrize("path", CHATS)
def test_an_image_is_refused_by_name(server, path):
    kind = {CHAT: "image_url", RESPONSES: "input_image", MESSAGES: "image"}[path]
    turns = [{"role": "user", "content": [{"type": kind, "image_url": {"url": f"{server.url}/picture"}}]}]
    assert "image" in refusal(server, path, body(path, turns))["message"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"n": 1, "logit_bias": {}, "user": "me", "store": False, "stop": None, "tools": None, "new_field": 1}),
        (COMPLETIONS, {"best_of": 1, "echo": False, "suffix": "", "logprobs": None}),
        (RESPONSES, {"include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}, "store": False}),
        (RESPONSES, {"prompt_cache_key": "k", "client_metadata": {}, "tools": [{"type": "web_search"}]}),
        (MESSAGES, {"metadata": {"user_id": "me"}, "context_management": {"edits": []}, "system": ""}),
    ],
)
def test_harmless_fields_change_nothing(server, path, fields):
    assert ask(server, path, limit=4, **fields)[:5] == ask(server, path, limit=4)[:5]


def test_a_function_in_a_namespace_is_called_and_sent_back_under_it(server):
    tools = [{"type": "namespace", "name": "files", "tools": TOOLS[RESPONSES]}]
    server.says(call_text("a").replace("write", "files__write"))
    (call,) = whole(server, RESPONSES, body(RESPONSES, tools=tools))["output"]
    assert (call["namespace"], call["name"]) == ("files", "write")
    whole(server, RESPONSES, body(RESPONSES, [{"role": "user", "content": "Hi"}, call], 1, tools=tools))
    assert server.engine.script in server.engine.prompt


def test_models_lists_the_one_model_and_its_context(server):
    (model,) = server.openai.models.list()
    assert (model.id, model.max_model_len) == (model_folder(), 4096)
    type(model).model_validate(model.to_dict(), strict=True)


def test_the_manuals_example_gets_both_answers(server, capsys):
    manual = (Path(__file__).parents[3] / "docs" / "clients.md").read_text()
    server.says("Paris.")
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1].replace("http://127.0.0.1:8000", server.url), {})
    assert capsys.readouterr().out == "Paris.\nParis.\n"
