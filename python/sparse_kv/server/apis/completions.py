"""OpenAI's /v1/completions."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from sparse_kv.chat.events import Event, Finish, TextDelta
from sparse_kv.chat.processor import ChatProcessor
from sparse_kv.engine.outputs import RequestOutput
from sparse_kv.server.apis.body import Json, Prompt, TokenLimit, TopCount
from sparse_kv.server.apis.choices import ChoicesBody, ChoicesReply


def _only_prompt(value: Any) -> Any:
    """Unwraps a batch of one prompt."""
    if not (isinstance(value, list) and value and isinstance(value[0], str | list)):
        return value
    if len(value) > 1:
        raise ValueError("a batch is not supported; send one request for each prompt")
    return value[0]


class CompletionBody(ChoicesBody):
    """Text or token ids to continue, without the chat template."""

    unsupported: ClassVar[Json] = ChoicesBody.unsupported | {"suffix": None, "response_format": {"type": "text"}}

    prompt: Annotated[str | list[int], BeforeValidator(_only_prompt)]
    max_tokens: TokenLimit = 16
    logprobs: TopCount | None = None

    def prepare(self, chat: ChatProcessor) -> Prompt:
        if len(chat.document):
            raise ValueError(f"model is {self.model!r}, a document that takes only chats; name any other model")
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
    _length = 0  # of the text so far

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
