"""The endpoints, once the model is loaded."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import prometheus_client
import pydantic_core
from aiohttp import web

from sparse_kv.chat.processor import ChatProcessor
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.request import CacheSalt, Request
from sparse_kv.engine.tokenizer import require_tokenizer
from sparse_kv.server.apis import tokenization
from sparse_kv.server.apis.body import Json, Prompt
from sparse_kv.server.apis.completions import CompletionBody, CompletionReply
from sparse_kv.server.apis.messages import MessagesBody
from sparse_kv.server.apis.reply import Reply
from sparse_kv.server.catalog import Catalog
from sparse_kv.server.engine_loop import EngineLoop
from sparse_kv.server.errors import ApiError
from sparse_kv.server.generation import Backlog, Generation
from sparse_kv.server.metrics import Metrics
from sparse_kv.server.preparing import prepared
from sparse_kv.server.sending import send_stream, send_whole

logger = logging.getLogger("sparse_kv")
MAX_REQUESTS = 256  # whose bodies have arrived, and that are being prepared, queued or answered


class Service:
    """Takes a request from its body to its reply: prepared in a worker thread, and generated in the engine's."""

    def __init__(
        self, engine: Engine, loop: asyncio.AbstractEventLoop, indexes: Mapping[str, str], names: Sequence[str]
    ) -> None:
        """`indexes` has the files to offer as models, by name. `names` replace the model's own."""
        require_tokenizer(engine.tokenizer, "the server takes text")
        self.engine, self.engine_loop = engine, EngineLoop(engine, loop)
        self.chat = ChatProcessor.of(engine)
        self.chat.warm_up()
        self._catalog = Catalog(engine, self.chat, indexes, names, self.engine_loop.call)
        self._metrics, self._requests = Metrics(engine), 0
        # A thread for each request, started on demand, so that a long tokenization never holds up a short one.
        self._workers = ThreadPoolExecutor(MAX_REQUESTS, "sparse-kv-prepare")

    async def health(self, request: web.Request) -> web.Response:
        if self.engine_loop.failed:
            raise ApiError(503, "the engine fails at every step; the server's log has the cause")
        return web.json_response({"status": "ok"})

    async def metrics(self, request: web.Request) -> web.Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": list(self._catalog.cards().values())})

    async def model(self, request: web.Request) -> web.Response:
        asked, cards = request.match_info["id"], self._catalog.cards()
        if (name := self._catalog.name_of(asked)) is None:
            message = f"there is no model {asked!r:.200}; this server has {', '.join(cards)}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return web.json_response(cards[name])

    async def count_tokens(self, request: web.Request, data: bytes) -> web.Response:
        return await self._reply(self._count, data)

    async def tokenize(self, request: web.Request, data: bytes) -> web.Response:
        return await self._reply(functools.partial(tokenization.tokenize, self.engine, self._chat_for), data)

    async def detokenize(self, request: web.Request, data: bytes) -> web.Response:
        return await self._reply(functools.partial(tokenization.detokenize, self.engine), data)

    async def generate(self, request: web.Request, data: bytes, reply_type: type[Reply]) -> web.StreamResponse:
        with self._slot():
            requests, reply = await prepared(self._workers, functools.partial(self.prepare, reply_type), data)
            backlog, at_once = Backlog(), max(1, self.engine.plan.sequences // 2)  # a list leaves room for others
            generations = [Generation(each, backlog) for each in requests]
            reply.generation = generations[0]
            for earlier, later in zip(generations, generations[at_once:], strict=False):
                earlier.successor = later
            for generation in generations[:at_once]:
                self.engine_loop.submit(generation)
            try:
                return await (send_stream if reply.body.stream else send_whole)(request, backlog, reply)
            finally:  # a disconnect cancels the handler
                for generation in (each for each in generations if each.queued_at):
                    self.engine_loop.cancel(generation)
                    self._metrics.record(generation)
                    number, summary = generation.request.id, generation.summary()
                    logger.info("request %d, %s, model %s: %s", number, request.path, reply.model, summary)

    def prepare(self, reply_type: type[Reply], data: bytes) -> tuple[list[Request], Reply]:
        """Parses, templates, tokenizes and checks a body: all that can refuse a request, before any header is sent."""
        body = reply_type.body_type.parse(data)
        params, (name, chat) = self.chat.sampling_params(**body.sampling()), self._catalog.resolve(body.model)

        def new_request(prompt: Prompt, prompt_logprobs: bool = False) -> Request:
            return self.engine.new_request(
                prompt.token_ids,
                params,
                reserve=False,
                boundaries=prompt.boundaries,
                constraint=prompt.constraint,
                skip_special_tokens=prompt.skip_special_tokens,
                salt=CacheSalt(body.cache_salt, len(chat.document)) if body.cache_salt else None,
                saved=chat.saved,
                prompt_logprobs=prompt_logprobs,
            )

        if isinstance(body, CompletionBody):
            requests = [new_request(each, body.scores_prompts) for each in body.prompts(chat)]
            return requests, CompletionReply(body, requests, chat, name, self.engine.tokenizer)
        prompt = body.prepare(chat)
        return [new_request(prompt)], reply_type(body, prompt, self.chat, name)

    def _chat_for(self, model: str) -> ChatProcessor:
        return self._catalog.resolve(model)[1]

    def _count(self, data: bytes) -> Json:
        body = MessagesBody.parse(data)
        return {"input_tokens": self._chat_for(body.model).count_tokens(body.chat_request())}

    async def _reply(self, handle: Callable[[bytes], Json], data: bytes) -> web.Response:
        """Answers a request that does not need the engine's thread."""
        with self._slot():
            text = await prepared(self._workers, lambda x: pydantic_core.to_json(handle(x)), data)
        return web.Response(body=text, content_type="application/json")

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
