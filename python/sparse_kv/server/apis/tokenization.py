"""vLLM's /tokenize and /detokenize."""

from collections.abc import Callable
from typing import ClassVar

from pydantic import Field

from sparse_kv.chat.processor import ChatProcessor
from sparse_kv.engine.engine import Engine
from sparse_kv.server.apis.body import Body, Json, unsupported
from sparse_kv.server.apis.chat_completions import ChatBody
from sparse_kv.server.errors import ApiError


class TokenizeBody(ChatBody):
    """A text, or a conversation as /v1/chat/completions takes it."""

    prompt: str | None = None
    messages: list[Json] = Field(default_factory=list)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    """Token ids to turn into text."""

    unsupported: ClassVar[Json] = {"skip_special_tokens": False}

    tokens: list[int] = Field(fail_fast=True)


def tokenize(engine: Engine, chat_for: Callable[[str], ChatProcessor], data: bytes) -> Json:
    """Returns the tokens that a completion or a chat with this body would get."""
    body, tokenizer = TokenizeBody.parse(data), engine.tokenizer
    if (body.prompt is None) != bool(body.messages):
        raise ApiError(400, "the body needs either prompt or messages", param="prompt")
    if body.prompt is None:
        if body.add_special_tokens:
            raise unsupported("add_special_tokens", "leave it out, since the chat template writes them")
        ids = list(map(int, body.prepare(chat_for(body.model)).token_ids))
    else:
        ids = chat_for(body.model).encode(body.prompt).tolist()
        added = ids[:1] == [tokenizer.bos_token_id] and not body.prompt.startswith(tokenizer.bos_token)
        ids = ids[1:] if added and body.add_special_tokens is False else ids
    names = tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": engine.plan.max_model_len, "tokens": ids, "token_strs": names}


def detokenize(engine: Engine, data: bytes) -> Json:
    """Returns the text of some tokens, with their special ones."""
    ids, most = DetokenizeBody.parse(data).tokens, 2 * engine.plan.max_model_len
    if len(ids) > most:
        raise ApiError(400, f"tokens has {len(ids):,} ids, and may have {most:,}; send it in parts", param="tokens")
    if (wrong := next((token for token in ids if not 0 <= token < engine.vocab_size), None)) is not None:
        raise ApiError(400, f"tokens has {wrong}, and needs ids from 0 to {engine.vocab_size - 1}", param="tokens")
    return {"prompt": engine.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)}
