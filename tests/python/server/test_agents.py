"""What real agents send, through the official SDKs: no history ends a session."""

import pytest

from server.rig import prose, running
from server.shapes import (
    APIS,
    CHAT,
    CHATS,
    MESSAGES,
    RESPONSES,
    TOOLS,
    ask,
    body,
    refusal,
    streamed,
    whole,
)
from server.test_apis import CHOICE
from server.test_conversations import user

UNSEEN = "[An image was here. You cannot see it"
PIXELS = "data:image/png;base64,UElYRUxT"
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": PIXELS}},
    RESPONSES: {"type": "input_image", "image_url": PIXELS},
    MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "UElYRUxT"}},
}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
PATCH = {"type": "custom", "name": "patch", "description": "Edits.", "format": GRAMMAR}
PATCHING = '<tool_call>\n{"name": "patch", "arguments": {"input": "-a\\n+\\"b\\""}}\n</tool_call>'


def step(path, result="Done.", arguments="{}", **fields):
    """A question, a call and its result, in an API's shapes."""
    if path == CHAT:
        call = {"id": "1", "type": "function", "function": {"name": "write", "arguments": arguments}}
        turns = {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": result}
    elif path == RESPONSES:
        call = {"type": "function_call", "call_id": "1", "name": "write", "arguments": arguments}
        turns = call, {"type": "function_call_output", "call_id": "1", "output": result}
    else:
        call = {"type": "tool_use", "id": "1", "name": "write", "input": arguments}
        answer = {"type": "tool_result", "tool_use_id": "1", "content": result, **fields}
        turns = {"role": "assistant", "content": [call]}, user([answer])
    return [user("Hello"), *turns]


def prompt_of(server, path, turns, **fields):
    ask(server, path, turns, 1, **fields)
    return server.engine.prompt


@pytest.mark.parametrize("path", APIS)
def test_half_an_emoji_becomes_a_replacement_character(server, path):
    assert "cut at \ufffd, \ufffd😀 \\ud83d" in prompt_of(server, path, "cut at \ud83d, \ude00😀 \\ud83d")


@pytest.mark.parametrize("arguments", ['{"text": "cut', "null", None])
@pytest.mark.parametrize("path", CHATS)
def test_broken_arguments_can_be_sent_back(server, path, arguments):
    assert '"name": "write"' in prompt_of(server, path, step(path, arguments=arguments))


@pytest.mark.parametrize("path", CHATS)
def test_the_model_is_told_of_an_image_that_it_cannot_see(server, path):
    image = [IMAGES[path]]
    for turns in (step(path, image), [*step(path), user(image)], [user(image), user("Never mind.")]):
        assert UNSEEN in (prompt := prompt_of(server, path, turns)) and "UElYRUxT" not in prompt


def test_the_blocks_of_messages_reach_the_model(server):
    document = {
        "type": "document",
        "title": "Notes",
        "source": {"type": "text", "media_type": "text/plain", "data": "A"},
    }
    found = {"type": "web_search_result", "title": "Oslo", "encrypted_content": "SECRET"}
    searched = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "capital"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]},
    ]
    reference = [{"type": "tool_reference", "tool_name": "look-up"}]
    turns = [user([document]), {"role": "assistant", "content": searched}, *step(MESSAGES, reference, is_error=True)]
    server.anthropic.messages.create(**body(MESSAGES, turns, 1))
    for text in ("Notes\nA", "capital", "Oslo", "The call failed:\n[The tool look-up is available.]"):
        assert text in server.engine.prompt
    assert "SECRET" not in server.engine.prompt and "Notes\nA" in prompt_of(server, MESSAGES, [user([document])])


def test_the_items_of_other_servers_tools_reach_the_model(server):
    items = [
        user("Hello"),
        {"type": "web_search_call", "id": "w", "status": "completed", "action": {"type": "search", "query": "capital"}},
        {"type": "image_generation_call", "id": "i", "status": "completed", "result": "SECRET"},
        {"type": "shell_call", "call_id": "1", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "1", "output": [{"stdout": "a.txt", "stderr": ""}]},
        {"type": "compaction", "encrypted_content": "SECRET"},
        {"type": "current_time_reminder", "id": "t", "current_time": "noon"},
    ]
    server.openai.responses.create(**body(RESPONSES, items, 1))
    places = [server.engine.prompt.index(text) for text in ("capital", UNSEEN, '"name": "shell"', "a.txt", "noon")]
    assert places == sorted(places) and "SECRET" not in server.engine.prompt


def test_a_custom_tool_is_called_with_free_text_and_sent_back(server):
    server.says(PATCHING)
    request = body(RESPONSES, tools=[PATCH], tool_choice={"type": "custom", "name": "patch"})
    with server.openai.responses.stream(**request) as stream:
        (call,) = stream.get_final_response().output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", '-a\n+"b"')
    assert "start: PATCH" in server.engine.prompt
    deltas = [x["delta"] for x in streamed(server, RESPONSES, request) if x["type"].endswith("call_input.delta")]
    assert deltas == [call.input]
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done."}
    assert PATCHING in prompt_of(server, RESPONSES, [user("Hello"), call.to_dict(), result], tools=[PATCH])
    custom = {"id": "1", "type": "custom", "custom": {"name": "patch", "input": call.input}}
    assert PATCHING in prompt_of(server, CHAT, [user("Hello"), {"role": "assistant", "tool_calls": [custom]}])


def test_items_add_and_remove_tools(server):
    server.says(PATCHING)
    turns = [{"type": "additional_tools", "role": "developer", "tools": [PATCH]}, user("Hello")]
    assert whole(server, RESPONSES, body(RESPONSES, turns))["output"][0]["type"] == "custom_tool_call"
    changes = {"add": [{"definition": TOOLS[RESPONSES][0]}], "remove": [{"type": "custom", "name": "patch"}]}
    update = {"type": "configuration_update", "tools": changes, "reasoning": {"effort": "none"}}
    prompt = prompt_of(server, RESPONSES, [*turns, update])
    assert "Writes." in prompt and "Edits." not in prompt and prompt.endswith("</think>\n\n")


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_allowed_tools_limit_the_call(server, path):
    functions = [{"name": name, "parameters": CHOICE} for name in ("first", "second", "third")]
    tools = [{"type": "function"} | ({"function": x} if path == CHAT else x) for x in functions]
    allowed = {"mode": "required", "tools": tools[1:2]}
    choice = {"type": "allowed_tools"} | ({"allowed_tools": allowed} if path == CHAT else allowed)
    server.says("<tool_call>", end="")
    ((name, _),) = ask(server, path, tools=tools, tool_choice=choice, parallel_tool_calls=False).calls
    assert name == "second" and "third" in server.engine.prompt


def test_verbosity_reaches_the_model(server):
    assert "Be kind.\n\nKeep your answers brief." in prompt_of(
        server, RESPONSES, "Hello", instructions="Be kind.", text={"verbosity": "low"}
    )
    assert "system\nGive thorough" in prompt_of(server, CHAT, "Hello", verbosity="high")


def test_json_mode_takes_a_schema(server):
    server.says('{"n":', end="")
    answer = ask(server, CHAT, response_format={"type": "json_object", "schema": CHOICE})
    assert "".join(answer.text.split()) in ('{"n":1}', '{"n":2}')


@pytest.mark.parametrize("path", APIS)
def test_max_tokens_of_minus_one_is_no_limit(server, path):
    server.says("#" * 20)
    assert ask(server, path, limit=-1).ending == "stop" and server.engine.params.max_tokens is None


@pytest.mark.parametrize("stream", [False, True])
def test_max_tokens_of_0_caches_the_prompt(server, stream):
    first = ask(server, MESSAGES, text := prose(200), 0, stream)
    assert (first.text, first.ending, first.output) == ("", "length", 0)
    assert ask(server, MESSAGES, text, 1).cached == first.prompt - 1


@pytest.mark.parametrize(
    ("path", "field", "value", "remedy"),
    [
        (CHAT, "repeat_penalty", 1.1, "use repetition_penalty"),
        (MESSAGES, "thread", {"type": "create"}, "send the whole conversation"),
        (MESSAGES, "compaction", {}, "ask the model for a summary"),
        (CHAT, "messages", [user([IMAGES[CHAT]])], "send their text"),
    ],
)
def test_a_refusal_names_the_field_and_the_remedy_in_the_reply_and_the_log(server, caplog, path, field, value, remedy):
    for text in (refusal(server, path, body(path) | {field: value})["message"], caplog.text):
        assert field in text and remedy in text and "UElYRUxT" not in text


@pytest.fixture(scope="module")
def thinker():
    with running("thinker", max_model_len=512, reasoning_budget=6) as server:
        yield server


def test_a_full_context_has_its_own_stop_reason(thinker):
    thinker.engine.script = ""
    request = body(MESSAGES, prose(470), 100, extra_body={"ignore_eos": True})
    assert thinker.anthropic.messages.create(**request).stop_reason == "model_context_window_exceeded"
    assert thinker.anthropic.messages.create(**request | {"max_tokens": 2}).stop_reason == "max_tokens"


@pytest.mark.parametrize(
    ("path", "fields", "budget"),
    [
        (CHAT, {}, 6),
        (CHAT, {"thinking_token_budget": -1}, 6),
        (CHAT, {"thinking_token_budget": 3}, 3),
        (CHAT, {"thinking_budget_tokens": 3}, 3),
        (RESPONSES, {"thinking_token_budget": 3}, 3),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 3}}, 3),
    ],
)
def test_each_apis_budget_ends_the_reasoning(thinker, path, fields, budget):
    thinker.says("#" * budget, end="")
    answer = ask(thinker, path, limit=12, **fields)
    assert answer.reasoning == "#" * budget and answer.text


def test_claude_codes_reminder_does_not_cost_the_reasoning(thinker):
    question, answer, results = step(MESSAGES)
    answer["content"].insert(0, {"type": "thinking", "thinking": "Hm.", "signature": ""})
    results["content"].append({"type": "text", "text": "<system-reminder>Be brief.</system-reminder>"})
    thinker.engine.script = ""
    prompt = prompt_of(thinker, MESSAGES, [question, answer, results])
    assert prompt.index("Hm.") < prompt.index("Done.") < prompt.index("Be brief.")
