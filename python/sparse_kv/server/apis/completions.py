"""OpenAI's /v1/completions, and what /v1/chat/completions shares with it."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BeforeValidator

from sparse_kv.chat.events import Event, Finish, TextDelta
from sparse_kv.chat.processor import ChatProcessor
from sparse_kv.engine.outputs import RequestOutput
from sparse_kv.server.apis.body import Body, Json, Prompt, Shape, Stops, TokenLimit, TopCount, unsupported
from sparse_kv.server.apis.reply import Reply
from sparse_kv.server.errors import ApiError

# Fields of vLLM's and llama.cpp's servers, which clients send to anything that speaks these two APIs.
_EXTENSIONS = {
    **dict.fromkeys(("grammar", "json_schema", "structured_outputs", "chat_template", "truncate_prompt_tokens")),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar")),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids", "bad_words", "prompt_logprobs")),
    **dict.fromkeys(("min_tokens", "mirostat", "use_beam_search", "include_stop_str_in_output"), 0),
    **dict.fromkeys(("typical_p", "repeat_penalty"), 1),
}


class StreamOptions(Shape):
    """Whether a last chunk gives the usage."""

    include_usage: bool = False


class ChoicesBody(Body):
    """The fields of both APIs that answer with `choices`."""

    unsupported: ClassVar[Json] = {"n": 1, "best_of": 1, "echo": False, "logit_bias": {}} | _EXTENSIONS

    stop: Stops | None = None
    stream_options: StreamOptions = StreamOptions()


B = TypeVar("B", bound=ChoicesBody)


class ChoicesReply(Reply[B]):
    """A reply that is one choice, streamed as chunks."""

    chunk_object: ClassVar[str]
    terminator = b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> Json:
        return error.openai()

    def chunk(self, **choice: Any) -> Json:
        return self._envelope(self.chunk_object, [{"index": 0, "logprobs": None, "finish_reason": None} | choice])

    def usage_chunk(self) -> Iterator[Json]:
        if self.body.stream_options.include_usage:
            yield self._envelope(self.chunk_object, []) | {"usage": self._usage()}

    def whole(self, kind: str, **choice: Any) -> Json:
        choice |= {"index": 0, "finish_reason": self.finish_reason}
        return self._envelope(kind, [choice]) | {"usage": self._usage()}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": choices}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.usage.prompt,
            "completion_tokens": self.usage.output,
            "total_tokens": self.usage.prompt + self.usage.output,
            "prompt_tokens_details": {"cached_tokens": self.usage.cached},
            "completion_tokens_details": {"reasoning_tokens": self.usage.reasoning},
        }


def _only_prompt(value: Any) -> Any:
    """Unwraps a batch of one prompt."""
    if not (isinstance(value, list) and value and isinstance(value[0], str | list)):
        return value
    if len(value) > 1:
        raise unsupported("prompt as a batch", "send one request for each prompt")
    return value[0]


class CompletionBody(ChoicesBody):
    """Text or token ids to continue, without the chat template."""

    unsupported: ClassVar[Json] = ChoicesBody.unsupported | {"suffix": None, "response_format": {"type": "text"}}

    prompt: Annotated[str | list[int], BeforeValidator(_only_prompt)]
    max_tokens: TokenLimit = 16
    logprobs: TopCount | None = None

    def prepare(self, chat: ChatProcessor) -> Prompt:
        ids = chat.encode(self.prompt) if isinstance(self.prompt, str) else self.prompt
        return Prompt(ids, _plain_events, skip_special_tokens=True)

    def sampling(self) -> Json:
        return super().sampling() | {"max_tokens": self.max_tokens, "stop": self.stop, "logprobs": self.logprobs}


def _plain_events(output: RequestOutput) -> list[Event]:
    events: list[Event] = [TextDelta(output.text)] if output.text else []
    return [*events, Finish(output.finish_reason)] if output.finish_reason else events


class CompletionReply(ChoicesReply[CompletionBody]):
    """The text that follows the prompt."""

    body_type, id_prefix, chunk_object = CompletionBody, "cmpl-", "text_completion"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._text: list[str] = []
        self._tokens: list[Json] = []
        self._length = 0

    def start(self) -> Iterator[Json]:
        yield self.keep_alive()

    def keep_alive(self) -> Json:
        return self.chunk(text="")

    def translate(self, event: Event) -> Iterator[Json]:
        text, tokens = event.text if isinstance(event, TextDelta) else "", self.take_logprobs()
        for token in tokens:
            token["offset"] = self._length
        self._text.append(text)
        self._tokens += tokens
        self._length += len(text)
        yield self.chunk(text=text, logprobs=self._columns(tokens), finish_reason=self.finish_reason)
        if isinstance(event, Finish):
            yield from self.usage_chunk()

    def result(self) -> Json:
        return self.whole("text_completion", text="".join(self._text), logprobs=self._columns(self._tokens))

    def _columns(self, tokens: list[Json]) -> Json | None:
        if self.body.logprobs is None:
            return None
        return {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            "top_logprobs": [{top["token"]: top["logprob"] for top in (*one["top_logprobs"], one)} for one in tokens],
            "text_offset": [token["offset"] for token in tokens],
        }
