"""OpenAI's /v1/responses, without stored state: each request brings the whole conversation."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from sparse_kv.chat.events import Event, Finish, ReasoningDelta, TextDelta, ToolCall
from sparse_kv.chat.request import ChatRequest
from sparse_kv.chat.validation import JsonObject
from sparse_kv.server.apis.body import (
    Body,
    Json,
    TokenLimit,
    TopCount,
    function_tool,
    log_once,
    output_schema,
    unsupported,
)
from sparse_kv.server.apis.reply import Reply, json_text, new_id
from sparse_kv.server.errors import ApiError


class Message(JsonObject):
    """A message of any role."""

    type: Literal["message"]
    role: str
    content: str | list[Json]


class FunctionCall(JsonObject):
    """A call that the model made."""

    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class FunctionCallOutput(JsonObject):
    """A call's result."""

    type: Literal["function_call_output"]
    call_id: str
    output: str | list[Json]


class Text(JsonObject):
    """A part of the model's reasoning."""

    text: str


class Reasoning(JsonObject):
    """The model's reasoning in an earlier reply."""

    type: Literal["reasoning"]
    content: list[Text] = Field(default_factory=list)
    summary: list[Text] = Field(default_factory=list)


class Tool(JsonObject):
    """A function, a namespace of functions, or a kind of tool that is skipped."""

    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    tools: list["Tool"] = Field(default_factory=list)


class TextOptions(JsonObject):
    """The answer's format."""

    format: Json = Field(default_factory=lambda: {"type": "text"})
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(JsonObject):
    """How much the model reasons."""

    effort: str | None = None


Item = Annotated[
    Message | FunctionCall | FunctionCallOutput | Reasoning,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message"} | item if isinstance(item, dict) else item),
]


class ResponsesBody(Body):
    """A conversation as a list of items."""

    unsupported: ClassVar[Json] = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "moderation", "context_management")),
        "background": False,
    }

    input: Annotated[
        list[Item], BeforeValidator(lambda value: [{"role": "user", "content": value}] if type(value) is str else value)
    ]
    instructions: str | None = None
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: TokenLimit | None = None
    include: list[str] = Field(default_factory=list)
    top_logprobs: TopCount = 0
    metadata: dict[str, str] | None = None

    def functions(self) -> Iterator[tuple[str | None, Tool]]:
        """Yields each function with its namespace. Tools that only OpenAI can run are skipped, not refused."""
        for outer in self.tools:
            namespace, tools = (outer.name, outer.tools) if outer.type == "namespace" else (None, [outer])
            for tool in tools:
                if tool.type == "function":
                    yield namespace, tool
                else:
                    log_once(f"skipping tools of the type {tool.type!r:.60}")

    def chat_request(self) -> ChatRequest:
        tools = [
            function_tool(_full_name(namespace, tool.name), tool.description, tool.parameters, tool.strict)
            for namespace, tool in self.functions()
        ]
        choice = self.tool_choice
        if isinstance(choice, dict):
            if choice.get("type") != "function":
                raise unsupported("tool_choice", "use none, auto, required or one function")
            choice = {"type": "function", "function": {"name": choice.get("name")}}
        schema = output_schema("text.format", self.text.format.get("type"), self.text.format.get("schema"))
        return ChatRequest(
            self._messages(), tools, choice, self.parallel_tool_calls, schema, reasoning_effort=self.reasoning.effort
        )

    def sampling(self) -> Json:
        wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
        limits = {"max_tokens": self.max_output_tokens, "logprobs": self.top_logprobs if wanted else None}
        return super().sampling() | limits

    def _messages(self) -> list[Json]:
        """Joins the reasoning, text and calls of one reply, which are separate items here, into one message."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def assistant(unless_it_has: str = "") -> Json:
            if not messages or messages[-1]["role"] != "assistant" or unless_it_has in messages[-1]:
                messages.append({"role": "assistant"})
            return messages[-1]

        for item in self.input:
            if isinstance(item, FunctionCallOutput):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            elif isinstance(item, FunctionCall):
                function = {"name": _full_name(item.namespace, item.name), "arguments": item.arguments}
                assistant().setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
            elif isinstance(item, Reasoning):
                text = "".join(part.text for part in item.content or item.summary)
                assistant("reasoning_content")["reasoning_content"] = text
            elif item.role == "assistant":
                assistant("content")["content"] = item.content
            else:
                messages.append({"role": item.role, "content": item.content})
        return messages


def _full_name(namespace: str | None, name: str) -> str:
    """Joins a namespace and a function's name, since chat templates know no namespaces."""
    return f"{namespace}__{name}" if namespace else name


class ResponsesReply(Reply[ResponsesBody]):
    """A list of items: reasoning, messages and function calls."""

    body_type, id_prefix = ResponsesBody, "resp_"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._functions = {_full_name(space, tool.name): (space, tool) for space, tool in self.body.functions()}
        self._sequence = itertools.count()

    def start(self) -> Iterator[Json]:
        yield self._event("created", response=self._response("in_progress"))
        yield self.keep_alive()

    def keep_alive(self) -> Json:
        return self._event("in_progress", response=self._response("in_progress"))

    def translate(self, event: Event) -> Iterator[Json]:
        tokens = self.take_logprobs()
        match event:
            case TextDelta(text):
                if self._block.get("type") != "message":
                    yield from self._open("msg_", type="message", role="assistant", content=[])
                self._text.append(text)
                self._tokens += tokens
                yield self._content_event("output_text.delta", delta=text, logprobs=tokens)
            case ReasoningDelta(text):
                if self._block.get("type") != "reasoning":
                    yield from self._open("rs_", type="reasoning", summary=[], content=[])
                self._text.append(text)
                yield self._content_event("reasoning_text.delta", delta=text)
            case ToolCall(name, arguments):
                namespace, tool = self._functions.get(name, (None, None))
                named = {"namespace": namespace, "name": tool.name} if namespace and tool else {"name": name}
                yield from self._open("fc_", type="function_call", call_id=new_id("call_"), arguments="", **named)
                self._text.append(json_text(arguments))
                yield self._item_event("function_call_arguments.delta", delta=self._text[0])
                yield from self._close("completed")
            case Finish():
                yield from self._close(self._status())
                yield self._event(self._status(), response=self.result())

    def failure(self, error: ApiError) -> Json:
        details = {"code": "server_error", "message": error.message}
        return self._event("failed", response=self._response("failed") | {"error": details})

    def result(self) -> Json:
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }
        details = {"reason": "max_output_tokens"} if self.finish_reason == "length" else None
        return self._response(self._status()) | {"usage": usage, "incomplete_details": details}

    def _status(self) -> str:
        return "incomplete" if self.finish_reason == "length" else "completed"

    def _response(self, status: str) -> Json:
        echoed = {"instructions", "tool_choice", "parallel_tool_calls", "text", "max_output_tokens", "metadata"}
        return self.body.model_dump(include=echoed | {"temperature", "top_p"}) | {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": None,
            "store": False,
            "tools": [tool.model_dump(exclude={"tools"}) for _, tool in self._functions.values()],
            "output": list(self._done),
        }

    def _open(self, id_prefix: str, **item: Any) -> Iterator[Json]:
        yield from self._close("completed")
        self._block = item | {"id": new_id(id_prefix), "status": "in_progress"}
        yield self._event("output_item.added", output_index=len(self._done), item=self._block)
        if "content" in item:
            yield self._content_event("content_part.added", part=self._part())

    def _close(self, status: str) -> Iterator[Json]:
        if not self._block:
            return
        if "content" in self._block:
            part = self._part()
            fields = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._content_event(f"{part['type']}.done", **fields)
            yield self._content_event("content_part.done", part=part)
            item = self._block | {"status": status, "content": [part]}
        else:
            yield self._item_event("function_call_arguments.done", name=self._block["name"], arguments=self._text[0])
            item = self._block | {"status": status, "arguments": self._text[0]}
        yield self._event("output_item.done", output_index=len(self._done), item=item)
        self._done.append(item)
        self._block, self._text, self._tokens = {}, [], []

    def _part(self) -> Json:
        text = "".join(self._text)
        if self._block["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": list(self._tokens)}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}

    def _item_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._block["id"], output_index=len(self._done), **fields)

    def _content_event(self, kind: str, **fields: Any) -> Json:
        return self._item_event(kind, content_index=0, **fields)
