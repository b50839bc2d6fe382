"""What the APIs' replies share: turning the engine's outputs into events, and events into a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Generic, TypeVar

import pydantic_core

from sparse_kv.chat.events import Event, Finish, ReasoningDelta
from sparse_kv.chat.processor import ChatProcessor
from sparse_kv.engine.outputs import RequestOutput, TokenLogprobs
from sparse_kv.server.apis.body import Body, Json, Prompt
from sparse_kv.server.errors import ApiError
from sparse_kv.server.generation import Generation

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
B = TypeVar("B", bound=Body)


class Reply(ABC, Generic[B]):
    """One answer in one API's shapes. The methods yield the stream's events, and build `result` along the way."""

    body_type: ClassVar[type[Body]]
    id_prefix: ClassVar[str]
    terminator: ClassVar[bytes] = b""
    generation: Generation  # of its first prompt, from when that is queued

    def __init__(self, body: B, prompt: Prompt, chat: ChatProcessor, model: str) -> None:
        self.body, self.model, self._parse, self._chat = body, model, prompt.parse, chat
        self.id, self.created = new_id(self.id_prefix), int(time.time())
        self.prompt_tokens, self.cached_tokens = len(prompt.token_ids), 0  # the first includes the second
        self.output_tokens = self.reasoning_tokens = 0  # likewise
        self.finish_reason: str | None = None
        self.stop_string: str | None = None
        self._logprobs: list[TokenLogprobs] = []  # that no event has carried yet
        self._text: list[str] = []  # of the answer, or of its open block
        self._tokens: list[Json] = []  # that text's log-probabilities
        self._done: list[Json] = []  # the finished blocks, in an API that has them
        self._block: Json = {}  # the one that is open

    def start(self) -> Iterator[Json]:
        """Yields the events that open a stream."""
        yield self.keep_alive()

    @abstractmethod
    def keep_alive(self) -> Json:
        """Returns an event that is valid at any point, and adds nothing to the answer."""

    @abstractmethod
    def translate(self, event: Event) -> Iterator[Json]:
        """Yields the API's events for one event of the chat parser."""

    def failure(self, error: ApiError) -> Json:
        """Returns the event that ends a stream with an error."""
        return error.openai()

    @abstractmethod
    def result(self) -> Json:
        """Returns the whole reply, for a client that does not stream."""

    def feed(self, output: RequestOutput) -> Iterator[Json]:
        self.cached_tokens, self.stop_string = output.cached_tokens, output.stop_string
        self.output_tokens += len(output.token_ids)
        if output.logprobs:
            ended_by_token = output.finish_reason == "stop" and output.stop_string is None
            self._logprobs += output.logprobs[:-1] if ended_by_token else output.logprobs
        for event in self._parse(output):
            if isinstance(event, ReasoningDelta):
                self.reasoning_tokens = self.output_tokens
            elif isinstance(event, Finish):
                self.finish_reason = event.reason
            yield from self.translate(event)

    def encode(self, events: Iterable[Json]) -> bytes:
        """Encodes events as server-sent events. An event's type, if it has one, is its name."""
        return b"".join(
            (f"event: {event['type']}\n".encode() if "type" in event else b"")
            + b"data: %b\n\n" % pydantic_core.to_json(event)
            for event in events
        )

    def take_logprobs(self) -> list[Json]:
        """Returns the log-probabilities of the tokens since the last call, in OpenAI's shape."""
        taken, self._logprobs = self._logprobs, []
        return [
            self._token(each.token_id, each.logprob) | {"top_logprobs": [self._token(*pair) for pair in each.top]}
            for each in taken
        ]

    def _token(self, token_id: int, logprob: float) -> Json:
        data = self._chat.token_bytes(token_id)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "bytes": list(data), "logprob": max(logprob, LOWEST_LOGPROB)}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def json_text(value: Any) -> str:
    return pydantic_core.to_json(value).decode()
