"""Checks messages and tools in OpenAI's chat shapes, and brings them to one plain form."""

import itertools
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, AliasChoices, AliasPath, BeforeValidator, Field, TypeAdapter

from sparse_kv.chat.validation import JsonObject, validated, without_nulls

Message = dict[str, Any]
MAX_TOOLS = 2048
LIST = Field(strict=False, fail_fast=True)  # a tuple will do
STRING_AS_PARTS = BeforeValidator(lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value)


def _text_type(kind: str) -> str:
    if kind not in ("text", "input_text", "output_text", "refusal"):
        raise ValueError(f"{kind[:40]!r} needs to be text: images, audio and files are not supported")
    return kind


class TextPart(JsonObject):
    """A part of a message's content."""

    type: Annotated[str, AfterValidator(_text_type)]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class EarlierCall(JsonObject):
    """A tool call in an assistant's message. Its arguments may be given as JSON text."""

    id: str = ""
    name: str = Field(validation_alias=AliasPath("function", "name"))
    arguments: Mapping[str, Any] = Field({}, validation_alias=AliasPath("function", "arguments"))

    @pydantic.field_validator("arguments", mode="before")
    @classmethod
    def _parse(cls, arguments: Any) -> Any:
        try:
            return json.loads(arguments) if arguments and isinstance(arguments, str) else arguments or {}
        except (ValueError, RecursionError) as error:
            raise ValueError(f"needs to be valid JSON: {error}") from None

    def plain(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": dict(self.arguments)}}


class ChatMessage(JsonObject):
    """A message of any role."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], LIST, STRING_AS_PARTS]
    name: str = ""
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Annotated[list[EarlierCall], LIST] = Field(default_factory=list)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _optional_content(cls, fields: Any) -> Any:
        optional = isinstance(fields, Mapping) and fields.get("role") in ("assistant", "tool")
        return {"content": ""} | without_nulls(fields) if optional else fields

    def plain(self) -> Message:
        role = "system" if self.role == "developer" else self.role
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
    if not (checked := [message.plain() for message in validated("messages", messages, MESSAGES)]):
        raise ValueError("messages is empty, and needs at least one message")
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
    """Checks tools, and returns each one's function by name. Fields keep their order, since the prompt shows it."""
    functions: dict[str, dict[str, Any]] = {}
    for i, tool in enumerate(validated("tools", tools, TOOLS) or ()):
        if not re.fullmatch(r"[\w.:/-]{1,128}", name := tool.name) or name in functions:
            needs = "1 to 128 letters, digits or _.:/-, used once"
            raise ValueError(f"tools[{i}].function.name is {name[:130]!r}, and needs {needs}")
        functions[name] = without_nulls(tools[i]["function"])
    return functions


def _in_call_order(results: list[Message], calls: list[dict[str, Any]]) -> list[Message]:
    """Sorts results as their calls were, and names them. Most templates write no ids, so order is all a model sees."""
    places = {call["id"]: i for i, call in enumerate(calls)}
    if len(places) == len(calls):
        results = sorted(results, key=lambda result: places.get(result["tool_call_id"], len(calls)))
    for i, result in enumerate(results[: len(calls)]):
        place = places.get(result["tool_call_id"], i) if len(places) == len(calls) else i
        result["name"] = calls[place]["function"]["name"]
    return results
