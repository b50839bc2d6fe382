"""Sending a reply while it is generated, with keep-alives through the silences."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable

import pydantic_core
from aiohttp import web

from sparse_kv.server.apis.body import Json
from sparse_kv.server.apis.reply import Reply
from sparse_kv.server.errors import ApiError, as_api_error
from sparse_kv.server.generation import Backlog

KEEP_ALIVE_SECONDS = 1.0
STATUS_SECONDS = 20.0  # how long a reply that is not streamed holds back its status; proxies give up after 30 or 60
WRITE_SECONDS = 300.0  # that a client may leave a write waiting
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def send_stream(request: web.Request, backlog: Backlog, reply: Reply) -> web.StreamResponse:
    response = web.StreamResponse(headers=_UNBUFFERED | {"Content-Type": "text/event-stream; charset=utf-8"})
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        await _in_time(request, response.write(reply.encode(reply.start())))
        try:
            async for events in _batches(backlog, reply):
                await _in_time(request, response.write(reply.encode(events or [reply.keep_alive()])))
        except ApiError as error:
            await _in_time(request, response.write(reply.encode([reply.failure(error)])))
        await _in_time(request, response.write_eof(reply.terminator))
    return response


async def send_whole(request: web.Request, backlog: Backlog, reply: Reply) -> web.StreamResponse:
    """Sends one JSON object. A slow one gets its status early, and then spaces, which JSON allows before a value."""
    response = web.StreamResponse(headers=_UNBUFFERED | {"Content-Type": "application/json"})
    due = time.monotonic() + STATUS_SECONDS
    with contextlib.suppress(ConnectionError):
        try:
            async for _ in _batches(backlog, reply):
                if time.monotonic() >= due:
                    await response.prepare(request)
                    await _in_time(request, response.write(b" "))
                    due = time.monotonic() + KEEP_ALIVE_SECONDS
        except ApiError:
            if not response.prepared or request.transport is None:
                raise
            request.transport.close()  # the status said 200, so only a broken reply tells the client otherwise
            return response
        await response.prepare(request)
        await _in_time(request, response.write_eof(pydantic_core.to_json(reply.result())))
    return response


async def _in_time(request: web.Request, write: Awaitable[None]) -> None:
    """Waits for a write, and hangs up on a client that has stopped reading."""
    try:
        async with asyncio.timeout(WRITE_SECONDS):
            await write
    except TimeoutError:
        if request.transport is not None:
            request.transport.abort()
        raise ConnectionAbortedError from None


async def _batches(backlog: Backlog, reply: Reply) -> AsyncIterator[list[Json]]:
    """Yields the reply's events as they come, and an empty list after each KEEP_ALIVE_SECONDS without any."""
    due = time.monotonic() + KEEP_ALIVE_SECONDS
    while reply.finish_reason is None:
        outputs = await backlog.take(due - time.monotonic())
        try:
            events = [event for output in outputs for event in reply.feed(output)]
        except Exception as error:
            raise as_api_error(error) from None
        if events or time.monotonic() >= due:
            yield events
            due = time.monotonic() + KEEP_ALIVE_SECONDS
