"""The endpoints, once the model is loaded."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import prometheus_client
from aiohttp import web

from sparse_kv.chat.processor import ChatProcessor
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.request import ContextLengthError
from sparse_kv.engine.tokenizer import require_tokenizer
from sparse_kv.server.apis.messages import MessagesBody
from sparse_kv.server.apis.reply import Reply
from sparse_kv.server.engine_loop import EngineLoop
from sparse_kv.server.errors import ApiError, PromptTooLong
from sparse_kv.server.generation import Generation
from sparse_kv.server.metrics import Metrics
from sparse_kv.server.sending import send_stream, send_whole

logger = logging.getLogger("sparse_kv")
MAX_REQUESTS = 256  # being read, queued or answered
MAX_BODY_BYTES = 32 << 20
T = TypeVar("T")


class Service:
    """Takes a request from its body to its reply: prepared in a worker thread, and generated in the engine's."""

    def __init__(self, engine: Engine, loop: asyncio.AbstractEventLoop, documents: Mapping[str, np.ndarray]) -> None:
        """`documents` has the tokens of loaded indexes, by the model name that each answers to."""
        require_tokenizer(engine.tokenizer, "the server takes text")
        self.engine, self.engine_loop = engine, EngineLoop(engine, loop)
        self.chat = ChatProcessor.of(engine)
        self.chat.warm_up()
        self._documents = {name: self.chat.about(tokens) for name, tokens in documents.items()}
        for name, tokens in documents.items():
            logger.info("The model %r answers about a document of %s tokens.", name, f"{len(tokens):,}")
        self._metrics, self._created, self._requests = Metrics(engine), int(time.time()), 0
        # A thread for each request, started on demand, so that a long tokenization never holds up a short one.
        self._workers = ThreadPoolExecutor(MAX_REQUESTS, "sparse-kv-prepare")

    async def health(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def metrics(self, request: web.Request) -> web.Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def models(self, request: web.Request) -> web.Response:
        shared = {"object": "model", "created": self._created, "owned_by": "sparse-kv"}
        models = [
            {"id": name, **shared, "max_model_len": self.engine.plan.max_model_len - len(chat.document)}
            for name, chat in ({self.engine.model.name: self.chat} | self._documents).items()
        ]
        return web.json_response({"object": "list", "data": models})

    async def count_tokens(self, request: web.Request) -> web.Response:
        with self._slot():
            count = await self._read(request, self._count)
        return web.json_response({"input_tokens": count})

    async def generate(self, request: web.Request, reply_type: type[Reply]) -> web.StreamResponse:
        with self._slot():
            generation, reply = await self._read(request, lambda data: self.prepare(reply_type, data))
            self.engine_loop.submit(generation)
            try:
                return await (send_stream if reply.body.stream else send_whole)(request, generation, reply)
            finally:  # a disconnect cancels the handler
                self.engine_loop.cancel(generation)
                self._metrics.record(generation)
                logger.info("request %d, %s: %s", generation.request.id, request.path, generation.summary())

    def prepare(self, reply_type: type[Reply], data: bytes) -> tuple[Generation, Reply]:
        """Parses, templates, tokenizes and checks a body: all that can refuse a request, before any header is sent."""
        body = reply_type.body_type.parse(data)
        params = self.chat.sampling_params(**body.sampling())
        prompt = body.prepare(self._documents.get(body.model, self.chat))
        request = self.engine.new_request(
            prompt.token_ids,
            params,
            reserve=False,
            boundaries=prompt.boundaries,
            constraint=prompt.constraint,
            skip_special_tokens=prompt.skip_special_tokens,
        )
        reply = reply_type(
            body, prompt, self.chat, body.model if body.model in self._documents else self.engine.model.name
        )
        return Generation(request, len(prompt.token_ids)), reply

    def _count(self, data: bytes) -> int:
        body = MessagesBody.parse(data)
        return self._documents.get(body.model, self.chat).count_tokens(body.chat_request())

    @contextlib.contextmanager
    def _slot(self) -> Iterator[None]:
        if self._requests >= MAX_REQUESTS:
            message = f"{MAX_REQUESTS} requests are already in progress; try again shortly"
            raise ApiError(429, message, code="rate_limit_exceeded")
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    async def _read(self, request: web.Request, handle: Callable[[bytes], T]) -> T:
        """Reads the body, and passes it to `handle` in a worker thread."""
        try:
            if (request.content_length or 0) > MAX_BODY_BYTES:
                raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
            data = await request.read()
        except web.HTTPRequestEntityTooLarge:
            raise ApiError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB; send less") from None
        except (web.RequestPayloadError, ConnectionError):
            raise ApiError(400, "the body is cut short, or does not match its Content-Encoding") from None
        try:
            return await asyncio.wrap_future(self._workers.submit(handle, data))
        except ContextLengthError as error:
            raise PromptTooLong(error.prompt_tokens, error.limit) from None
        except (ValueError, TypeError) as error:
            raise ApiError(400, str(error)) from None
