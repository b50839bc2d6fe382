"""What the APIs' request bodies share: parsing, sampling fields, and the fields that are refused."""

import functools
import logging
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pydantic
import pydantic_core
from pydantic import AliasChoices, BeforeValidator, Field

from sparse_kv.chat.events import Event
from sparse_kv.chat.processor import ChatProcessor
from sparse_kv.chat.request import ChatRequest
from sparse_kv.chat.validation import JsonObject, first_fault, without_nulls
from sparse_kv.engine.outputs import RequestOutput
from sparse_kv.engine.request import Constraint
from sparse_kv.engine.sampling import SamplingParams
from sparse_kv.server.errors import ApiError

logger = logging.getLogger("sparse_kv")
MAX_NESTING = 200  # the limit of pydantic's JSON parser
# An escaped backslash, a surrogate pair, or half of one: what JavaScript leaves when it cuts a string in an emoji.
SURROGATES = re.compile(rb"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f][0-9a-f]{2})", re.I)
REMEDIES = {
    "repeat_penalty": "use repetition_penalty",
    "functions": "use tools",
    "function_call": "use tool_choice",
    "n": "send a request for each answer",
    "chat_template": "start the server with --chat-template",
    "stop_token_ids": "use stop",
    "guided_choice": "use response_format with an enum",
    **dict.fromkeys(("json_schema", "guided_json", "structured_outputs"), "use response_format"),
    **dict.fromkeys(("previous_response_id", "conversation", "thread"), "send the whole conversation each time"),
    "compaction": "ask the model for a summary in a message",
}

Json = dict[str, Any]
_UNLIMITED = BeforeValidator(lambda value: None if value == -1 else value)  # as llama.cpp's clients ask
TokenLimit = Annotated[Annotated[int, Field(ge=1)] | None, _UNLIMITED]
TokenCount = Annotated[Annotated[int, Field(ge=0)] | None, _UNLIMITED]
# The reasoning budget, under vLLM's name and llama.cpp's.
ThinkingBudget = Annotated[
    TokenCount,
    Field(validation_alias=AliasChoices("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens")),
]
Verbosity = Literal["low", "medium", "high"]
TopCount = Annotated[int, Field(ge=0, le=20)]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=64),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class Prompt(NamedTuple):
    """What the engine is given for a body, and the function that turns its outputs into events."""

    token_ids: np.ndarray | list[int]
    parse: Callable[[RequestOutput], list[Event]]
    boundaries: Sequence[int] = ()
    constraint: Constraint | None = None
    skip_special_tokens: bool = False


class Body(JsonObject):
    """A request for an answer.

    `unsupported` holds the fields that would change the answer and that we cannot honour, each with the value, if any,
    that changes nothing. Other unknown fields are accepted, since clients add new ones with every release.
    """

    unsupported: ClassVar[Json] = {}

    model: str = ""  # any name but an index's is answered by the one model, since agents ask for several by fixed names
    stream: bool = False
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool = False

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            fields = _from_json(data)
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON of at most {MAX_NESTING} levels: {error}") from None
        try:
            body = cls.model_validate(fields)
        except pydantic.ValidationError as error:
            param, fault = first_fault(error)
            raise ApiError(400, str(fault), param=param or None) from None
        extra = body.model_extra or {}
        for name, neutral in cls.unsupported.items():
            if extra.get(name, neutral) not in (neutral, [], ""):
                raise unsupported(name, REMEDIES.get(name, "leave it out"))
        if ignored := sorted(extra.keys() - cls.unsupported.keys()):
            log_once(f"fields without effect here: {ignored!r:.300}")
        return body

    def chat_request(self) -> ChatRequest:
        raise NotImplementedError

    def prepare(self, chat: ChatProcessor) -> Prompt:
        try:
            prompt = chat.prepare(self.chat_request())
        except (ValueError, TypeError) as error:
            if param := getattr(error, "param", None):
                raise ApiError(400, str(error), param=param) from None
            raise
        return Prompt(prompt.token_ids, prompt.parser.feed, prompt.boundaries, prompt.constraint)

    def sampling(self) -> Json:
        """Returns the fields of SamplingParams that the body sets."""
        fields = self.model_dump(include=Body.model_fields.keys() & SamplingParams.__annotations__, exclude_none=True)
        return fields | {"top_p": 1.0, "top_k": 1} if self.top_p == 0 else fields


def _from_json(data: bytes) -> Any:
    """Parses JSON, in which half a surrogate pair becomes U+FFFD."""
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError:
        mended = SURROGATES.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], data)
        return pydantic_core.from_json(mended, allow_inf_nan=False)


def unsupported(param: str, remedy: str) -> ApiError:
    message = f"{param} is not supported, and ignoring it would change the answer; {remedy}"
    return ApiError(400, message, param=param, code="unsupported_parameter")


@functools.lru_cache(maxsize=256)
def log_once(message: str) -> None:
    logger.info("%s", message)


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool) -> Json:
    """Returns a tool in the shape that ChatRequest takes."""
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": without_nulls(fields)}


def output_schema(param: str, kind: Any, schema: Any) -> Json | None:
    """Returns the schema that an output format asks for: none for text, and any object for JSON mode."""
    if kind == "text":
        return None
    if kind == "json_object" and schema is None:
        return {"type": "object"}
    if kind in ("json_object", "json_schema") and isinstance(schema, dict):
        return schema
    raise ApiError(400, f"{param} needs the type text, json_object, or json_schema with a schema", param=param)
