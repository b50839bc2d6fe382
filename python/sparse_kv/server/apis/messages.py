"""Anthropic's /v1/messages."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from sparse_kv.chat.events import Event, Finish, ReasoningDelta, TextDelta, ToolCall
from sparse_kv.chat.messages import STRING_AS_PARTS
from sparse_kv.chat.request import ChatRequest
from sparse_kv.chat.schemas import at
from sparse_kv.chat.validation import JsonObject
from sparse_kv.engine.outputs import RequestOutput
from sparse_kv.server.apis.body import Body, Json, Stops, TokenCount, function_tool, output_schema
from sparse_kv.server.apis.reply import Reply, json_text, new_id
from sparse_kv.server.errors import ApiError

BILLING_HEADER = "x-anthropic-billing-header:"  # opens a system block that changes with every request
REMINDER = "<system-reminder>"  # opens the text that Claude Code adds after tools' results
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class Text(JsonObject):
    """A block of text."""

    type: Literal["text"]
    text: str


class Thinking(JsonObject):
    """The model's reasoning in an earlier reply."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(JsonObject):
    """A call that the model made."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = None


class ToolResult(JsonObject):
    """A call's result."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Json], STRING_AS_PARTS] = Field(default_factory=list)
    is_error: bool = False

    def chat_message(self) -> Json:
        failure = [{"type": "text", "text": "The call failed:"}] if self.is_error else []
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": failure + self.content}


class OtherBlock(JsonObject):
    """A document, an image, or any block that another server's tools left in the conversation."""

    type: str


_KINDS = {kind: kind for kind in ("text", "thinking", "tool_use", "tool_result")} | {"redacted_thinking": "thinking"}
Block = Annotated[
    Annotated[Text, Tag("text")]
    | Annotated[Thinking, Tag("thinking")]
    | Annotated[ToolUse, Tag("tool_use")]
    | Annotated[ToolResult, Tag("tool_result")]
    | Annotated[OtherBlock, Tag("block")],
    Discriminator(lambda block: _KINDS.get(str(at(block, "type")), "block")),
]


class Message(JsonObject):
    """One turn, which may hold several tools' results."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], STRING_AS_PARTS]

    def chat_messages(self) -> Iterator[Json]:
        message: Json = {}
        for block in self.content:
            if isinstance(block, ToolResult):
                yield block.chat_message()
            elif isinstance(block, ToolUse):
                call = {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
                message.setdefault("tool_calls", []).append(call)
            elif isinstance(block, Thinking):
                message["reasoning_content"] = message.get("reasoning_content", "") + block.thinking
            else:
                message.setdefault("content", []).append(block.model_dump())
        if message:
            role = "system" if self._only_reminds() else self.role
            yield ({} if role == "assistant" else {"content": ""}) | message | {"role": role}

    def _only_reminds(self) -> bool:
        """Whether all beside the results is reminders. As a user's message they would end the model's turn."""
        others = [block for block in self.content if not isinstance(block, ToolResult)]
        reminds = all(isinstance(block, Text) and block.text.lstrip().startswith(REMINDER) for block in others)
        return reminds and len(others) < len(self.content)


class Tool(JsonObject):
    """A tool that the client runs. The other types are defined or run by Anthropic."""

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool = False


class ToolChoice(JsonObject):
    """Whether the model may, must or must not call a tool."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def chat_choice(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class ThinkingOptions(JsonObject):
    """Whether the model reasons, and for how many tokens."""

    type: str
    budget_tokens: TokenCount = None


class OutputConfig(JsonObject):
    """The reasoning effort and the answer's format."""

    effort: str | None = None
    format: Json | None = None


class MessagesBody(Body):
    """A conversation of content blocks, to answer or to count."""

    unsupported: ClassVar[Json] = dict.fromkeys(("container", "mcp_servers", "thread", "compaction"))

    messages: list[Message]
    system: Annotated[list[Text], STRING_AS_PARTS] = Field(default_factory=list)
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None  # the earlier name of output_config.format
    max_tokens: TokenCount = None  # 0 only caches the prompt
    stop_sequences: Stops | None = None

    def chat_request(self) -> ChatRequest:
        system = [block for block in self.system if block.text and not block.text.startswith(BILLING_HEADER)]
        turns = [Message.model_construct(role="system", content=system), *self.messages]
        messages = [message for turn in turns for message in turn.chat_messages()]
        output = self.output_config.format or self.output_format or {"type": "text"}
        return ChatRequest(
            messages,
            [function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools],
            self.tool_choice.chat_choice(),
            not self.tool_choice.disable_parallel_tool_use,
            output_schema("output_config.format", output.get("type"), output.get("schema")),
            thinking=None if self.thinking is None else self.thinking.type != "disabled",
            reasoning_effort=self.output_config.effort,
            reasoning_budget=None if self.thinking is None else self.thinking.budget_tokens,
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
        )

    def sampling(self) -> Json:
        return super().sampling() | {
            "max_tokens": 1 if self.max_tokens == 0 else self.max_tokens,
            "stop": self.stop_sequences,
        }


class MessagesReply(Reply[MessagesBody]):
    """A list of blocks: thinking, text and tool use."""

    body_type, id_prefix = MessagesBody, "msg_"

    def start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.result()}

    def keep_alive(self) -> Json:
        return {"type": "ping"}

    def feed(self, output: RequestOutput) -> Iterator[Json]:
        if self.body.max_tokens == 0 and output.finish_reason:  # the one token is left out
            output = dataclasses.replace(output, token_ids=[], text="", finish_reason="length", stop_string=None)
        return super().feed(output)

    def translate(self, event: Event) -> Iterator[Json]:
        match event:
            case TextDelta(text):
                yield from self._write("text", text)
            case ReasoningDelta(text):
                yield from self._write("thinking", text, signature="")
            case ToolCall(name, arguments):
                yield from self._open(type="tool_use", id=new_id("toolu_"), name=name, input={})
                yield self._event("delta", delta={"type": "input_json_delta", "partial_json": json_text(arguments)})
                self._block = self._block | {"input": arguments}
                yield from self._close()
            case Finish():
                yield from self._close()
                yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
                yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Json:
        return error.anthropic()

    def result(self) -> Json:
        message = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return message | self._stop() | {"content": list(self._done), "usage": self._usage()}

    def _stop(self) -> Json:
        if self.finish_reason == "stop" and self.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_string}
        if self.finish_reason == "length" and self.output_tokens != self.body.max_tokens:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": self.finish_reason and _STOP_REASONS[self.finish_reason], "stop_sequence": None}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.output_tokens,
        }

    def _write(self, kind: str, text: str, **fields: Any) -> Iterator[Json]:
        if self._block.get("type") != kind:
            yield from self._open(type=kind, **{kind: ""}, **fields)
        self._text.append(text)
        yield self._event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _open(self, **block: Any) -> Iterator[Json]:
        yield from self._close()
        self._block = block
        yield self._event("start", content_block=block)

    def _close(self) -> Iterator[Json]:
        if self._block:
            yield self._event("stop")
            self._done.append(self._block | ({self._block["type"]: "".join(self._text)} if self._text else {}))
            self._block, self._text = {}, []

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._done), **fields}
