"""Checks messages and tools in OpenAI's chat shapes, and brings them to one plain form."""

import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

Message = dict[str, Any]
MAX_TOOLS = 2048
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # and their fields
KINDS = {str: "a string", list: "a list", Mapping: "an object", bool: "true or false"}


def expect(name: str, value: Any, kind: Any) -> Any:
    """`value`, if it is of one of the `KINDS`. The error does not quote it, since errors are logged."""
    if not isinstance(value, (list, tuple) if kind is list else kind):
        got = "missing" if value is None else f"of type {type(value).__name__}"
        raise TypeError(f"{name} is {got}, and needs {KINDS[kind]}")
    return value


def plain_messages(messages: Any) -> list[Message]:
    """Messages with string contents, arguments as objects, one leading system message, and results in call order."""
    if not expect("messages", messages, list):
        raise ValueError("messages is empty, and needs at least one message")
    checked = [_message(f"messages[{i}]", message) for i, message in enumerate(messages)]
    plain: list[Message] = []
    for role, group in itertools.groupby(checked, lambda message: message["role"]):
        run = list(group)
        if role == "system" and not plain:
            run = [joined("system", run)]
        elif role == "tool" and plain:
            run = _in_call_order(run, plain[-1].get("tool_calls", []))
        plain += run
    return plain


def joined(role: str, messages: list[Message]) -> Message:
    return {"role": role, "content": "\n\n".join(message["content"] for message in messages)}


def plain_tools(tools: Any) -> dict[str, dict[str, Any]]:
    """Each tool's function, by name."""
    functions: dict[str, dict[str, Any]] = {}
    if tools is not None and len(expect("tools", tools, list)) > MAX_TOOLS:
        raise ValueError(f"tools has {len(tools):,} entries, and needs at most {MAX_TOOLS:,}")
    for i, tool in enumerate(tools or ()):
        if (kind := expect(f"tools[{i}]", tool, Mapping).get("type", "function")) != "function":
            raise ValueError(f"tools[{i}].type is {kind!r}, and needs 'function'")
        where = f"tools[{i}].function"
        function = {k: v for k, v in expect(where, tool.get("function"), Mapping).items() if v is not None}
        name = expect(f"{where}.name", function.get("name"), str)
        if not re.fullmatch(r"[\w.:/-]{1,128}", name) or name in functions:
            raise ValueError(f"{where}.name is {name[:130]!r}, and needs 1 to 128 letters, digits or _.:/-, used once")
        for key, kind in ("description", str), ("parameters", Mapping), ("strict", bool):
            if key in function:
                expect(f"{where}.{key}", function[key], kind)
        functions[name] = function
    return functions


def _message(where: str, message: Any) -> Message:
    role = expect(f"{where}.role", expect(where, message, Mapping).get("role"), str)
    if role not in ROLES:
        raise ValueError(f"{where}.role is {role[:40]!r}, and needs one of {', '.join(ROLES)}")
    content = message.get("content")
    if content is None and role in ("assistant", "tool"):
        content = ""
    plain: Message = {"role": ROLES[role], "content": _text(f"{where}.content", content)}
    if role == "tool":
        plain["tool_call_id"] = expect(f"{where}.tool_call_id", message.get("tool_call_id") or "", str)
    elif message.get("name"):
        plain["name"] = expect(f"{where}.name", message["name"], str)
    if role == "assistant":
        if reasoning := message.get("reasoning_content") or message.get("reasoning"):
            # Templates read it under either name.
            plain["reasoning_content"] = plain["thinking"] = expect(f"{where}.reasoning_content", reasoning, str)
        if calls := expect(f"{where}.tool_calls", message.get("tool_calls") or [], list):
            plain["tool_calls"] = [_call(f"{where}.tool_calls[{i}]", call) for i, call in enumerate(calls)]
    return plain


def _text(where: str, content: Any) -> str:
    if not isinstance(content, list | tuple):
        return expect(where, content, str)
    texts = []
    for i, part in enumerate(content):
        kind = expect(f"{where}[{i}].type", expect(f"{where}[{i}]", part, Mapping).get("type"), str)
        if kind not in TEXT_PARTS:
            raise ValueError(
                f"{where}[{i}] is {kind[:40]!r}, and needs text: images, audio and files are not supported"
            )
        texts.append(expect(f"{where}[{i}].{TEXT_PARTS[kind]}", part.get(TEXT_PARTS[kind]), str))
    return "\n".join(texts)


def _call(where: str, call: Any) -> dict[str, Any]:
    function = expect(f"{where}.function", expect(where, call, Mapping).get("function"), Mapping)
    name = expect(f"{where}.function.name", function.get("name"), str)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{where}.function.arguments needs to be valid JSON: {error}") from None
    function = {"name": name, "arguments": dict(expect(f"{where}.function.arguments", arguments, Mapping))}
    return {"id": expect(f"{where}.id", call.get("id") or "", str), "type": "function", "function": function}


def _in_call_order(results: list[Message], calls: list[dict[str, Any]]) -> list[Message]:
    """Sorts results as their calls were, and names them. Most templates write no ids, so order is all a model sees."""
    places = {call["id"]: i for i, call in enumerate(calls)}
    if len(places) == len(calls):
        results = sorted(results, key=lambda result: places.get(result["tool_call_id"], len(calls)))
    for i, result in enumerate(results[: len(calls)]):
        place = places.get(result["tool_call_id"], i) if len(places) == len(calls) else i
        result["name"] = calls[place]["function"]["name"]
    return results
