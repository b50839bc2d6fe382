"""Asks each API the same thing, checks the reply against the official SDK's types, and brings it to one form."""

import json
from typing import NamedTuple

import anthropic.types
import openai.types
import openai.types.chat
import openai.types.responses
import pydantic

CHAT, COMPLETIONS, RESPONSES, MESSAGES = APIS = [
    f"/v1/{name}" for name in ("chat/completions", "completions", "responses", "messages")
]
CHATS = [CHAT, RESPONSES, MESSAGES]
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
FUNCTION = {"name": "write", "description": "Writes.", "parameters": SCHEMA}
TOOLS = {
    CHAT: [{"type": "function", "function": FUNCTION}],
    RESPONSES: [{"type": "function", **FUNCTION}],
    MESSAGES: [{"name": "write", "description": "Writes.", "input_schema": SCHEMA}],
}
_TYPES = {
    path: [pydantic.TypeAdapter(kind) for kind in kinds]
    for path, kinds in {
        CHAT: (openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
        COMPLETIONS: (openai.types.Completion, openai.types.Completion),
        RESPONSES: (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
        MESSAGES: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    }.items()
}
_ENDINGS = {"end_turn": "stop", "stop_sequence": "stop", "tool_use": "tool_calls", "max_tokens": "length"}


class Answer(NamedTuple):
    text: str
    reasoning: str
    calls: list  # names and arguments
    ending: str  # as Chat Completions names it
    prompt: int
    cached: int
    output: int


def body(path, said="Hello", limit=200, **fields):
    turns = [{"role": "user", "content": said}] if isinstance(said, str) else said
    own = {COMPLETIONS: {"prompt": said}, RESPONSES: {"input": turns}}.get(path, {"messages": turns})
    return {"model": "any", "max_output_tokens" if path == RESPONSES else "max_tokens": limit, **own, **fields}


def call_text(text):
    return f'<tool_call>\n{{"name": "write", "arguments": {{"text": "{text}"}}}}\n</tool_call>'


def events(path, lines):
    """The events of a stream, each of which is on a `data:` line and fits the SDK's type."""
    name = None
    for line in (each.decode().rstrip("\n") for each in lines):
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line and line != "data: [DONE]":
            assert line.startswith("data: ")
            event = json.loads(line.removeprefix("data: "))
            assert event.get("type") == name
            if name != "ping" and "error" not in event:  # the SDKs handle these two before their types
                checked = event
                if path == COMPLETIONS:  # OpenAI's chunks have null here too, which its one type leaves out
                    checked = event | {"choices": [choice | {"finish_reason": "stop"} for choice in event["choices"]]}
                _TYPES[path][1].validate_json(json.dumps(checked), strict=True)
            yield event


def streamed(client, path, request):
    status, headers, data = client.fetch(path, request | {"stream": True})
    assert (status, headers.get_content_type()) == (200, "text/event-stream"), data
    assert data.endswith(b"data: [DONE]\n\n") == (path in (CHAT, COMPLETIONS))
    return list(events(path, data.split(b"\n")))


def whole(client, path, request):
    reply = client.json(path, request)
    _TYPES[path][0].validate_json(json.dumps(reply), strict=True)
    return reply


def refusal(client, path, request, status=400):
    error = client.json(path, request, status)
    if path.startswith(MESSAGES):
        anthropic.types.ErrorResponse.model_validate(error, strict=True)
    else:
        openai.types.ErrorObject.model_validate(error["error"], strict=True)
    return error["error"]


def ask(client, path, said="Hello", limit=200, stream=False, **fields):
    request = body(path, said, limit, **fields)
    if stream:
        return answer_of(path, streamed(client, path, request | {"stream_options": {"include_usage": True}}))
    return answer_of(path, [whole(client, path, request)])


def answer_of(path, parts):
    return {RESPONSES: _from_response, MESSAGES: _from_message}.get(path, _from_choices)(parts)


def _from_choices(parts):
    choices, usage = [choice for part in parts for choice in part["choices"]], parts[-1]["usage"]
    deltas = [choice.get("delta", choice.get("message", {"content": choice.get("text")})) for choice in choices]
    texts = ["".join(delta.get(key) or "" for delta in deltas) for key in ("content", "reasoning_content")]
    functions = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
    (ending,) = [choice["finish_reason"] for choice in choices if choice["finish_reason"]]
    counts = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"]
    assert usage["total_tokens"] == counts[0] + counts[2]
    return Answer(*texts, [(each["name"], json.loads(each["arguments"])) for each in functions], ending, *counts)


def _from_response(parts):
    response = parts[-1].get("response", parts[-1])
    items, usage = response["output"], response["usage"]
    texts = {item["id"]: item.get("arguments") or item["content"][0]["text"] for item in items}
    if len(parts) > 1:
        assert [part["sequence_number"] for part in parts] == list(range(len(parts)))
        assert [part["item"] for part in parts if part["type"] == "response.output_item.done"] == items
        for key, text in texts.items():
            assert "".join(part.get("delta", "") for part in parts if part.get("item_id") == key) == text
    joined = ["".join(texts[x["id"]] for x in items if x["type"] == kind) for kind in ("message", "reasoning")]
    calls = [(item["name"], json.loads(item["arguments"])) for item in items if item["type"] == "function_call"]
    ending = "length" if response["status"] == "incomplete" else "tool_calls" if calls else "stop"
    counts = usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"]
    return Answer(*joined, calls, ending, *counts)


def _from_message(parts):
    if len(parts) == 1:
        (last,), blocks = parts, parts[0]["content"]
    else:
        assert (parts[0]["type"], parts[-1]["type"]) == ("message_start", "message_stop")
        last, blocks = parts[-2] | parts[-2]["delta"], [x["content_block"] for x in parts if "content_block" in x]
        assert [x["index"] for x in parts if x["type"] == "content_block_stop"] == list(range(len(blocks)))
        for part in (x for x in parts if x["type"] == "content_block_delta"):
            block, delta = blocks[part["index"]], part["delta"]
            if block["type"] == "tool_use":
                block["input"] = json.loads(delta["partial_json"])
            else:
                block[block["type"]] += delta[block["type"]]
    texts, usage = ["".join(block.get(key, "") for block in blocks) for key in ("text", "thinking")], last["usage"]
    calls = [(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
    cached = usage["cache_read_input_tokens"]
    return Answer(
        *texts, calls, _ENDINGS[last["stop_reason"]], usage["input_tokens"] + cached, cached, usage["output_tokens"]
    )
