"""Accepting connections and reading bodies, so that idle sockets and slow uploads cannot shut other clients out."""

import asyncio
import contextlib
import resource
import socket
from collections.abc import Callable, Iterator

from aiohttp import web

from sparse_kv.server.errors import ApiError

MAX_CONNECTIONS = 4096
RESERVED_FILES = 128  # descriptors that connections leave to the disk tier, the GPU's driver and the rest
MAX_BODY_BYTES = 32 << 20
MAX_UPLOAD_BYTES = 1 << 30  # of all the bodies that are arriving
UPLOAD_SECONDS = 60.0  # for which a body may stall
RETRY_SECONDS = 0.1  # after the system has refused a connection


def raise_file_limit() -> None:
    """Raises the process's limit on open files to what the connections need, as far as the system allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MAX_CONNECTIONS + RESERVED_FILES)), hard))


class Connections:
    """Keeps connections and uploads within their limits, by closing those that have been silent for the longest."""

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Transport, None] = {}  # for a request or the rest of one, the most silent first
        self._answering: set[asyncio.Transport] = set()
        self._uploads: dict[asyncio.Transport, int] = {}  # bytes so far

    async def accept(self, listener: socket.socket, protocol: Callable[[], asyncio.BaseProtocol]) -> None:
        """Accepts one connection at a time. asyncio's server takes a whole backlog, and so runs out of descriptors."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                transport, _ = await loop.connect_accepted_socket(protocol, (await loop.sock_accept(listener))[0])
            except OSError:
                self._keep_within(len(self._waiting) + len(self._answering) - 1)
                await asyncio.sleep(RETRY_SECONDS)
                continue
            self._heard_from(transport)
            files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            self._keep_within(min(MAX_CONNECTIONS, max(files - RESERVED_FILES, files // 2)))

    async def read_body(self, request: web.Request) -> bytes:
        transport, data = _transport(request), bytearray()
        try:
            while max(len(data), request.content_length or 0) <= MAX_BODY_BYTES:
                self._heard_from(transport)
                self._uploads[transport] = len(data)
                self._limit_uploads()
                async with asyncio.timeout(UPLOAD_SECONDS):
                    if not (piece := await request.content.readany()):
                        return bytes(data)
                data += piece
        except TimeoutError:
            raise ApiError(408, f"no more of the body came for {UPLOAD_SECONDS:g} s; send the request again") from None
        except (web.RequestPayloadError, ConnectionError):
            raise ApiError(400, "the body is cut short, or does not match its Content-Encoding") from None
        finally:
            self._uploads.pop(transport, None)
        raise ApiError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB; send less")

    @contextlib.contextmanager
    def answering(self, request: web.Request) -> Iterator[None]:
        """Keeps a request's connection from being closed to make room."""
        self._answering.add(transport := _transport(request))
        self._waiting.pop(transport, None)
        try:
            yield
        finally:
            self._answering.discard(transport)
            self._heard_from(transport)

    def _heard_from(self, transport: asyncio.Transport) -> None:
        self._waiting.pop(transport, None)
        if transport not in self._answering:
            self._waiting[transport] = None

    def _keep_within(self, most: int) -> None:
        if len(self._waiting) + len(self._answering) > most:
            self._waiting = {x: None for x in self._waiting if x.get_extra_info("socket").fileno() >= 0}
        while self._waiting and len(self._waiting) + len(self._answering) > most:
            self._close(next(iter(self._waiting)))

    def _limit_uploads(self) -> None:
        while sum(self._uploads.values()) > MAX_UPLOAD_BYTES:
            self._close(next(transport for transport, size in self._uploads.items() if size))

    def _close(self, transport: asyncio.Transport) -> None:
        self._waiting.pop(transport, None)
        self._uploads.pop(transport, None)
        transport.abort()


def _transport(request: web.Request) -> asyncio.Transport:
    if request.transport is None:
        raise ApiError(400, "the client has hung up")
    return request.transport
