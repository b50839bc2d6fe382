"""OpenAI's /v1/completions."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Self

import pydantic
from pydantic import BeforeValidator, Field

from sparse_kv.chat.events import Event, Finish, TextDelta
from sparse_kv.chat.processor import ChatProcessor
from sparse_kv.core import interrupts
from sparse_kv.engine.detokenizer import Detokenizer
from sparse_kv.engine.outputs import RequestOutput, TokenLogprobs
from sparse_kv.engine.request import Request
from sparse_kv.server.apis.body import Json, Prompt, TokenLimit, TopCount
from sparse_kv.server.apis.choices import ChoicesBody, ChoicesReply

MAX_PROMPTS, MAX_LIST_TOKENS = 2048, 1 << 20


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) and value and isinstance(value[0], str | list) else [value]


class CompletionBody(ChoicesBody):
    """Texts or lists of token ids to continue, without the chat template."""

    unsupported: ClassVar[Json] = {
        **{name: neutral for name, neutral in ChoicesBody.unsupported.items() if name != "echo"},
        "suffix": None,
        "response_format": {"type": "text"},
    }

    prompt: Annotated[
        list[str | Annotated[list[int], Field(fail_fast=True)]],
        Field(max_length=MAX_PROMPTS),
        BeforeValidator(_as_list),
    ]
    max_tokens: TokenLimit = 16
    logprobs: TopCount | None = None
    echo: bool = False
    _only_echoes: bool = False

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _allow_no_tokens(cls, fields: Any, validate: Any) -> Self:
        """With `echo`, `max_tokens` may be 0. One token is then generated, and left out of the reply."""
        only_echoes = isinstance(fields, dict) and fields.get("echo") is True and fields.get("max_tokens") == 0
        body = validate(fields | {"max_tokens": 1} if only_echoes else fields)
        body._only_echoes = only_echoes
        return body

    @property
    def scores_prompts(self) -> bool:
        return self.echo and self.logprobs is not None

    def prompts(self, chat: ChatProcessor) -> Iterator[Prompt]:
        if len(chat.document):
            raise ValueError(f"model is {self.model!r}, a document that takes only chats; name any other model")
        total = 0
        for given in self.prompt:
            interrupts.check()
            total += len(ids := chat.encode(given) if isinstance(given, str) else given)
            if total > MAX_LIST_TOKENS and len(self.prompt) > 1:
                raise ValueError(f"prompt is a list of over {MAX_LIST_TOKENS:,} tokens; send it in parts")
            yield Prompt(ids, _plain_events, skip_special_tokens=True)

    def sampling(self) -> Json:
        return super().sampling() | {"max_tokens": self.max_tokens, "stop": self.stop, "logprobs": self.logprobs}


def _plain_events(output: RequestOutput) -> list[Event]:
    events: list[Event] = [TextDelta(output.text)] if output.text else []
    return [*events, Finish(output.finish_reason)] if output.finish_reason else events


@dataclass
class _Choice:
    """One prompt's part of the reply. Its tokens are in the shape of `take_logprobs`, each with an "offset"."""

    index: int
    echo: str | None = None  # the prompt's text, until it is sent
    echo_offsets: Iterator[int] = field(default_factory=lambda: iter(()))  # of its tokens that are still to be scored
    unsent: list[Json] = field(default_factory=list)
    tokens: list[Json] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    length: int = 0  # of that text
    finish_reason: str | None = None


class CompletionReply(ChoicesReply[CompletionBody]):
    """A choice for each prompt, with the text that follows it. A stream's chunks each belong to one choice."""

    body_type, id_prefix, chunk_object = CompletionBody, "cmpl-", "text_completion"

    def __init__(
        self, body: CompletionBody, requests: Sequence[Request], chat: ChatProcessor, model: str, tokenizer: Any
    ) -> None:
        super().__init__(body, Prompt([], _plain_events), chat, model)
        self.prompt_tokens, self._unfinished = sum(len(request.prompt) for request in requests), len(requests)
        self._choices = {request.id: _Choice(index) for index, request in enumerate(requests)}
        self._choice = self._choices[requests[0].id]  # that the latest output was for
        for request, given in zip(requests, body.prompt, strict=True) if body.echo else ():
            interrupts.check()
            choice, ids = self._choices[request.id], request.prompt.tolist()
            choice.echo, choice.echo_offsets = _echoed(tokenizer, ids, given)
            if body.scores_prompts:  # nothing predicts the first token
                choice.unsent = [self._token(ids[0], 0.0) | {"logprob": None, "offset": next(choice.echo_offsets)}]

    def keep_alive(self) -> Json:
        return self.chunk(text="", index=next((x.index for x in self._choices.values() if not x.finish_reason), 0))

    def feed(self, output: RequestOutput) -> Iterator[Json]:
        choice = self._choice = self._choices[output.request_id]
        choice.unsent += [x | {"offset": next(choice.echo_offsets)} for x in self._shaped(output.prompt_logprobs)]
        if output.token_ids and choice.echo is not None:
            yield from self.translate(TextDelta(choice.echo))
            choice.echo = None
        self.cached_tokens += output.cached_tokens if output.finish_reason else 0
        if self.body._only_echoes:
            yield from self.translate(Finish("length")) if output.finish_reason else ()
            return
        self.output_tokens += len(output.token_ids)
        # A harness drops an echo's last token as the generated one, so an end token has to be there too.
        if output.finish_reason != "stop" or output.stop_string is not None or self.body.echo:
            choice.unsent += [x | {"offset": choice.length} for x in self._shaped(output.logprobs or [])]
        for event in self._parse(output):
            yield from self.translate(event)

    def translate(self, event: Event) -> Iterator[Json]:
        choice, text = self._choice, event.text if isinstance(event, TextDelta) else ""
        tokens, choice.unsent = choice.unsent, []
        choice.text.append(text)
        choice.tokens += tokens
        choice.length += len(text)
        if isinstance(event, Finish):
            choice.finish_reason, self._unfinished = event.reason, self._unfinished - 1
            self.finish_reason = None if self._unfinished else event.reason
        yield self.chunk(**self._fields(choice, text, tokens))
        yield from self.usage_chunk()

    def result(self) -> Json:
        choices = [self._fields(choice, "".join(choice.text), choice.tokens) for choice in self._choices.values()]
        return self.whole("text_completion") | {"choices": choices}

    def _shaped(self, logprobs: list[TokenLogprobs]) -> list[Json]:
        self._logprobs = logprobs
        return self.take_logprobs()

    def _fields(self, choice: _Choice, text: str, tokens: list[Json]) -> Json:
        logprobs = None if self.body.logprobs is None else _columns(tokens)
        return {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": choice.finish_reason}


def _columns(tokens: list[Json]) -> Json:
    return {
        "tokens": [token["token"] for token in tokens],
        "token_logprobs": [token["logprob"] for token in tokens],
        "top_logprobs": [
            None if one["logprob"] is None else {top["token"]: top["logprob"] for top in (*one["top_logprobs"], one)}
            for one in tokens
        ],
        "text_offset": [token["offset"] for token in tokens],
    }


def _echoed(tokenizer: Any, ids: list[int], given: str | list[int]) -> tuple[str, Iterator[int]]:
    """Returns a prompt's text, and where each of its tokens starts in it."""
    detokenizer = Detokenizer(tokenizer, (), skip_special_tokens=False)
    pieces = [detokenizer.add([token], last=count == len(ids)) for count, token in enumerate(ids, 1)]
    text = given if isinstance(given, str) else "".join(pieces)
    added = len(text) - sum(map(len, pieces))  # a BOS that the tokenizer put in front is no part of the text
    return text, (max(0, start) for start in itertools.accumulate(map(len, pieces), initial=added))
