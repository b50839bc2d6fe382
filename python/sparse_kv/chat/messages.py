"""Checks messages and tools in OpenAI's chat shapes, and brings them to one plain form."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AliasChoices, AliasPath, BeforeValidator, Field, TypeAdapter

from sparse_kv.chat.content import TEXT_TYPES, medium_of, text_of
from sparse_kv.chat.schemas import at
from sparse_kv.chat.validation import JsonObject, about_field, validated, without_nulls

Message = dict[str, Any]
MAX_TOOLS = 2048
CUSTOM_INPUT = "input"  # the one argument of a custom tool, which takes free text
NO_RESULT = "[This call gave no result.]"
LIST = Field(strict=False, fail_fast=True)  # a tuple will do
STRING_AS_PARTS = BeforeValidator(lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value)


class Part(JsonObject):
    """A part of a message's content, of any type."""

    type: str
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))
    medium: str | None = None  # what it held, if that was no text

    @pydantic.model_validator(mode="before")
    @classmethod
    def _as_text(cls, part: Any) -> Any:
        if not isinstance(part, Mapping) or part.get("type") in TEXT_TYPES:
            return part
        return {"type": part.get("type"), "text": text_of(part), "medium": medium_of(part)}


class EarlierCall(JsonObject):
    """A tool call in an assistant's message. Its arguments may be given as JSON text, even if that is broken."""

    id: str = ""
    name: str = Field(validation_alias=AliasPath("function", "name"))
    arguments: Mapping[str, Any] = Field({}, validation_alias=AliasPath("function", "arguments"))

    @pydantic.model_validator(mode="before")
    @classmethod
    def _custom_as_function(cls, call: Any) -> Any:
        if not isinstance(custom := at(call, "custom"), Mapping):
            return call
        return {**call, "function": {"name": custom.get("name"), "arguments": {CUSTOM_INPUT: custom.get("input")}}}

    @pydantic.field_validator("arguments", mode="before")
    @classmethod
    def _parse(cls, arguments: Any) -> Any:
        parsed = arguments
        with contextlib.suppress(ValueError, RecursionError):
            parsed = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
        return {} if parsed is None else parsed if isinstance(parsed, Mapping) else {"invalid_arguments": arguments}

    def plain(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": dict(self.arguments)}}


class ChatMessage(JsonObject):
    """A message of any role."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[Part], LIST, STRING_AS_PARTS]
    name: str = ""
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Annotated[list[EarlierCall], LIST] = Field(default_factory=list)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _optional_content(cls, fields: Any) -> Any:
        optional = isinstance(fields, Mapping) and fields.get("role") in ("assistant", "tool", "function")
        return {"content": ""} | without_nulls(fields) if optional else fields

    def plain(self) -> Message:
        role = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        plain: Message = {"role": role, "content": "\n".join(part.text for part in self.content)}
        if role == "tool":
            plain["tool_call_id"] = self.tool_call_id
        elif self.name:
            plain["name"] = self.name
        if role == "assistant" and (reasoning := self.reasoning_content or self.reasoning):
            plain["reasoning_content"] = plain["thinking"] = reasoning  # templates read it under either name
        if role == "assistant" and self.tool_calls:
            plain["tool_calls"] = [call.plain() for call in self.tool_calls]
        return plain


class FunctionTool(JsonObject):
    """A function that the model may call."""

    type: Literal["function"] = "function"
    name: str = Field(validation_alias=AliasPath("function", "name"))
    description: str | None = Field(None, validation_alias=AliasPath("function", "description"))
    parameters: Mapping[str, Any] | None = Field(None, validation_alias=AliasPath("function", "parameters"))
    strict: bool | None = Field(None, validation_alias=AliasPath("function", "strict"))


MESSAGES: TypeAdapter = TypeAdapter(Annotated[list[ChatMessage], LIST])
TOOLS: TypeAdapter = TypeAdapter(Annotated[list[FunctionTool], LIST, Field(max_length=MAX_TOOLS)] | None)


def plain_messages(messages: Any) -> list[Message]:
    """Checks messages, and returns them with string contents, one leading system message, and results in call order."""
    if not (checked := validated("messages", messages, MESSAGES)):
        raise ValueError("messages is empty, and needs at least one message")
    _refuse_new_media(checked)
    plain = [message.plain() for message in checked]
    if leading := list(itertools.takewhile(lambda message: message["role"] == "system", plain)):
        plain[: len(leading)] = [joined("system", leading)]
    return [message for step in steps(plain) for message in _in_call_order(step)]


def steps(messages: list[Message]) -> Iterator[list[Message]]:
    """Yields what comes before the first assistant's message, and then each of those with all up to the next."""
    starts = [i for i, message in enumerate(messages) if message["role"] == "assistant" or not i]
    return (messages[start:end] for start, end in itertools.pairwise([*starts, len(messages)]))


def joined(role: str, messages: list[Message]) -> Message:
    return {"role": role, "content": "\n\n".join(message["content"] for message in messages)}


def plain_tools(tools: Any) -> dict[str, dict[str, Any]]:
    """Checks tools, and returns each one's function by name. Fields keep their order, since the prompt shows it."""
    functions: dict[str, dict[str, Any]] = {}
    for i, tool in enumerate(validated("tools", tools, TOOLS) or ()):
        if not re.fullmatch(r"[\w.:/-]{1,128}", name := tool.name) or name in functions:
            needs = "1 to 128 letters, digits or _.:/-, used once"
            raise ValueError(f"tools[{i}].function.name is {name[:130]!r}, and needs {needs}")
        functions[name] = without_nulls(tools[i]["function"])
    return functions


def no_result(call: Mapping[str, Any]) -> Message:
    """The result of a call that the conversation leaves unanswered."""
    return {"role": "tool", "content": NO_RESULT, "tool_call_id": call["id"], "name": call["function"]["name"]}


def _refuse_new_media(messages: list[ChatMessage]) -> None:
    """Refuses a question about an image. An agent goes on, since some put their tools' images in users' messages."""
    if messages[-1].role == "user" and not any(message.role == "tool" for message in messages):
        for i, part in enumerate(messages[-1].content):
            if part.type not in TEXT_TYPES and part.medium:
                path = f"messages[{len(messages) - 1}].content[{i}]"
                remedy = "images, audio and files are not supported; send their text instead"
                raise about_field(path, ValueError(f"{path} is of type {part.type[:40]!r}, and {remedy}"))


def _in_call_order(step: list[Message]) -> list[Message]:
    """Sorts results as their calls were, and names them. Most templates write no ids, so order is all a model sees."""
    calls, results = step[0].get("tool_calls", []), [message for message in step if message["role"] == "tool"]
    if not (calls and results):
        return step
    places = {call["id"]: i for i, call in enumerate(calls)}
    if len(places) < len(calls):
        places = {}
    elif (answered := {result["tool_call_id"] for result in results}) < places.keys():
        results += [no_result(call) for call in calls if call["id"] not in answered]
    results.sort(key=lambda result: places.get(result["tool_call_id"], len(calls)))
    for i, result in enumerate(results[: len(calls)]):
        result["name"] = calls[places.get(result["tool_call_id"], i)]["function"]["name"]
    *slots, last = (i for i, message in enumerate(step) if message["role"] == "tool")
    ordered = dict(zip(slots, results, strict=False))
    return [
        *(ordered.get(i, message) for i, message in enumerate(step[:last])),
        *results[len(slots) :],
        *step[last + 1 :],
    ]
