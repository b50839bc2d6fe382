"""What OpenAI's two older APIs share: both answer with a list of choices."""

from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

from sparse_kv.chat.validation import JsonObject
from sparse_kv.server.apis.body import Body, Json, Stops
from sparse_kv.server.apis.reply import Reply

# Fields of vLLM's and llama.cpp's servers, which clients send to anything that speaks these two APIs.
_EXTENSIONS = {
    **dict.fromkeys(("grammar", "json_schema", "structured_outputs", "chat_template", "truncate_prompt_tokens")),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar")),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids", "bad_words", "prompt_logprobs")),
    **dict.fromkeys(("min_tokens", "mirostat", "use_beam_search", "include_stop_str_in_output"), 0),
    **dict.fromkeys(("typical_p", "repeat_penalty"), 1),
}


class StreamOptions(JsonObject):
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

    def chunk(self, **choice: Any) -> Json:
        return self._envelope(self.chunk_object, [{"index": 0, "logprobs": None, "finish_reason": None} | choice])

    def usage_chunk(self) -> Iterator[Json]:
        if self.finish_reason and self.body.stream_options.include_usage:
            yield self._envelope(self.chunk_object, []) | {"usage": self._usage()}

    def whole(self, kind: str, **choice: Any) -> Json:
        choice |= {"index": 0, "finish_reason": self.finish_reason}
        return self._envelope(kind, [choice]) | {"usage": self._usage()}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": choices}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.output_tokens,
            "total_tokens": self.prompt_tokens + self.output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }
