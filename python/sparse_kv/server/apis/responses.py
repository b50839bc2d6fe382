"""OpenAI's /v1/responses, without stored state: each request brings the whole conversation."""

import itertools
from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field

from sparse_kv.chat.events import Event, Finish, ReasoningDelta, TextDelta, ToolCall
from sparse_kv.chat.messages import CUSTOM_INPUT
from sparse_kv.chat.request import ChatRequest
from sparse_kv.server.apis.body import (
    Body,
    Json,
    ThinkingBudget,
    TokenLimit,
    TopCount,
    output_schema,
    unsupported,
)
from sparse_kv.server.apis.items import (
    Items,
    ReasoningOptions,
    TextOptions,
    Tool,
    Tools,
    Update,
    chat_messages,
    names_of,
    tools_after,
)
from sparse_kv.server.apis.reply import Reply, json_text, new_id
from sparse_kv.server.errors import ApiError

# For each kind of call: its ids' prefix, its events' name, and the field with what the model wrote.
_CALLS = {
    "function_call": ("fc_", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input", "input"),
}


class ResponsesBody(Body):
    """A conversation as a list of items."""

    unsupported: ClassVar[Json] = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "moderation", "context_management")),
        "background": False,
    }

    input: Items
    instructions: str | None = None
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking_token_budget: ThinkingBudget = None
    max_output_tokens: TokenLimit = None
    include: list[str] = Field(default_factory=list)
    top_logprobs: TopCount = 0
    metadata: dict[str, str] | None = None

    def chat_request(self) -> ChatRequest:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        tools, effort, output = tools_after(self.tools, self.input), self.reasoning.effort, self.text.format
        for update in (item for item in self.input if isinstance(item, Update)):
            effort, output = update.reasoning.effort or effort, update.text.format if update.text else output
        return ChatRequest(
            system + chat_messages(self.input),
            [tool.chat_tool(name) for name, (_, tool) in tools.items()],
            self._chat_choice(tools),
            self.parallel_tool_calls,
            output_schema("text.format", output.get("type"), output.get("schema")),
            reasoning_effort=effort,
            reasoning_budget=self.thinking_token_budget,
            verbosity=self.text.verbosity,
        )

    def sampling(self) -> Json:
        wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
        limits = {"max_tokens": self.max_output_tokens, "logprobs": self.top_logprobs if wanted else None}
        return super().sampling() | limits

    def _chat_choice(self, tools: Tools) -> str | Json:
        if isinstance(choice := self.tool_choice, str):
            return choice
        is_one = choice.get("type") in ("function", "custom")
        listed = [choice] if is_one else choice.get("tools")
        if not (is_one or choice.get("type") == "allowed_tools") or not isinstance(listed, list):
            raise unsupported("tool_choice", "use none, auto, required, one tool, or allowed_tools with its tools")
        chosen = [{"type": "function", "function": {"name": name}} for x in listed for name in names_of(x, tools)]
        return chosen[0] if is_one else {"allowed_tools": {"mode": choice.get("mode", "auto"), "tools": chosen}}


class ResponsesReply(Reply[ResponsesBody]):
    """A list of items: reasoning, messages and calls."""

    body_type, id_prefix = ResponsesBody, "resp_"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._functions = tools_after(self.body.tools, self.body.input)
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
                is_custom = tool is not None and tool.type == "custom"
                id_prefix, events, field = _CALLS[kind := "custom_tool_call" if is_custom else "function_call"]
                yield from self._open(id_prefix, type=kind, call_id=new_id("call_"), **{field: ""}, **named)
                self._text.append(_custom_input(arguments) if is_custom else json_text(arguments))
                yield self._item_event(f"{events}.delta", delta=self._text[0])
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
            _, events, field = _CALLS[self._block["type"]]
            yield self._item_event(f"{events}.done", name=self._block["name"], **{field: self._text[0]})
            item = self._block | {"status": status, field: self._text[0]}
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


def _custom_input(arguments: Json) -> str:
    """A custom tool's text, under whatever name the model gave it. Anything else stays JSON, for the tool to refuse."""
    text = next(iter(arguments.values())) if len(arguments) == 1 else arguments.get(CUSTOM_INPUT)
    return text if isinstance(text, str) else json_text(arguments)
