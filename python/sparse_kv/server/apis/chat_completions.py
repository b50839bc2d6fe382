"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field

from sparse_kv.chat.events import Event, ReasoningDelta, TextDelta, ToolCall
from sparse_kv.chat.request import ChatRequest
from sparse_kv.chat.validation import JsonObject
from sparse_kv.server.apis.body import Json, ThinkingBudget, TokenLimit, TopCount, Verbosity, output_schema
from sparse_kv.server.apis.choices import ChoicesBody, ChoicesReply
from sparse_kv.server.apis.reply import json_text, new_id
from sparse_kv.server.errors import ApiError


class ResponseFormat(JsonObject):
    """Free text, any JSON object, or JSON that fits the schema in `json_schema`."""

    type: str
    json_schema: Json = Field(default_factory=dict)
    bare_schema: Json | None = Field(default=None, alias="schema")  # where llama.cpp's clients put it


class ChatBody(ChoicesBody):
    """A conversation in the shapes that ChatRequest takes, and checks."""

    unsupported: ClassVar[Json] = {
        **ChoicesBody.unsupported,
        **dict.fromkeys(("audio", "functions", "function_call", "moderation", "web_search_options", "documents")),
        "modalities": ["text"],
        "add_generation_prompt": True,
        "continue_final_message": False,
    }

    messages: list[Json]
    tools: list[Json] | None = None
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    reasoning_effort: str | None = None
    thinking_token_budget: ThinkingBudget = None
    verbosity: Verbosity = "medium"
    chat_template_kwargs: Json = Field(default_factory=dict)
    max_tokens: TokenLimit = None
    max_completion_tokens: TokenLimit = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    return_progress: bool = False

    def chat_request(self) -> ChatRequest:
        output = self.response_format
        return ChatRequest(
            self.messages,
            self.tools,
            self.tool_choice,
            self.parallel_tool_calls,
            output_schema("response_format", output.type, output.json_schema.get("schema", output.bare_schema)),
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            reasoning_budget=self.thinking_token_budget,
            verbosity=self.verbosity,
        )

    def sampling(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        return super().sampling() | {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "stop": self.stop,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }


class ChatReply(ChoicesReply[ChatBody]):
    """The assistant's message. Its reasoning is in `reasoning_content`, where other open servers put it."""

    body_type, id_prefix, chunk_object = ChatBody, "chatcmpl-", "chat.completion.chunk"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._reasoning: list[str] = []
        self._calls: list[Json] = []

    def start(self) -> Iterator[Json]:
        yield self.chunk(delta={"role": "assistant", "content": ""}) | self._progress()

    def keep_alive(self) -> Json:
        return self.chunk(delta={}) | self._progress()

    def translate(self, event: Event) -> Iterator[Json]:
        delta: Json = {}
        match event:
            case TextDelta(text):
                self._text.append(text)
                delta = {"content": text}
            case ReasoningDelta(text):
                self._reasoning.append(text)
                delta = {"reasoning_content": text}
            case ToolCall(name, arguments):
                function = {"name": name, "arguments": json_text(arguments)}
                self._calls.append({"id": new_id("call_"), "type": "function", "function": function})
                delta = {"tool_calls": [self._calls[-1] | {"index": len(self._calls) - 1}]}
        tokens = self.take_logprobs()
        self._tokens += tokens
        yield (
            self.chunk(delta=delta, logprobs=self._content(tokens), finish_reason=self.finish_reason) | self._timings()
        )
        yield from self.usage_chunk()

    def result(self) -> Json:
        message: Json = {"role": "assistant", "content": "".join(self._text), "refusal": None}
        if self._reasoning:
            message["reasoning_content"] = "".join(self._reasoning)
        if self._calls:
            message |= {"content": message["content"] or None, "tool_calls": self._calls}
        return self.whole("chat.completion", message=message, logprobs=self._content(self._tokens)) | self._timings()

    def _progress(self) -> Json:
        reading = self.body.return_progress and not self.output_tokens
        return {"prompt_progress": self.generation.progress()} if reading else {}

    def _timings(self) -> Json:
        return {"timings": self.generation.timings()} if self.body.return_progress and self.finish_reason else {}

    def _content(self, tokens: list[Json]) -> Json | None:
        return {"content": tokens, "refusal": None} if self.body.logprobs else None
