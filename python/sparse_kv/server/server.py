"""The server's life: listening, loading the model, serving and shutting down."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

from aiohttp import web
from aiohttp.http import HttpProcessingError

from sparse_kv.engine.engine import Engine
from sparse_kv.server.access import Access
from sparse_kv.server.app import App
from sparse_kv.server.service import Service

logger = logging.getLogger("sparse_kv")
SHUTDOWN_SECONDS = 1.0  # for clients to read that their requests have failed


def _without_bytes(record: logging.LogRecord) -> bool:
    """Rewords aiohttp's report of a request that it cannot parse, which quotes the bytes, and so perhaps a prompt."""
    if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError):
        record.msg, record.args, record.exc_info = "a request was not valid HTTP", (), None
    return True


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port") from None


def warn_if_exposed(address: str, access: Access) -> None:
    if access.api_key is None and not ipaddress.ip_address(address).is_loopback:
        logger.warning("Warning: anyone who can reach %s can use this server and its cache; set --api-key", address)


@contextlib.contextmanager
def serving(
    listener: socket.socket,
    access: Access,
    load: Callable[[], Engine],
    indexes: Mapping[str, str] | None = None,
    names: Sequence[str] = (),
) -> Iterator[Service]:
    """Answers HTTP in a second thread, with 503 until `load` returns. The caller then runs `service.engine_loop`.

    So one thread loads the model, steps it and closes it. Leaving the block saves what the disk tier lacks. `indexes`
    has the files to offer as models, by name, and `names` replace the model's own.
    """
    address, port = listener.getsockname()[:2]
    warn_if_exposed(address, access)
    app = App(access)
    with contextlib.ExitStack() as closed_last, _http_thread(app, listener) as loop:
        engine = load()
        closed_last.callback(engine.close)
        app.service = Service(engine, loop, indexes or {}, names)
        logger.info(
            "Serving %s at http://%s:%d. A request may have %s tokens, and %s tokens fit in the cache.",
            engine.model.name,
            f"[{address}]" if ":" in address else address,
            port,
            f"{engine.plan.max_model_len:,}",
            f"{engine.plan.host_tokens:,}",
        )
        with contextlib.closing(app.service.engine_loop):
            yield app.service


@contextlib.contextmanager
def _http_thread(app: App, listener: socket.socket) -> Iterator[asyncio.AbstractEventLoop]:
    logging.getLogger("aiohttp.server").addFilter(_without_bytes)
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(app.web, access_log=None, handler_cancellation=True, shutdown_timeout=SHUTDOWN_SECONDS)
    loop.run_until_complete(runner.setup())
    assert runner.server is not None
    accepting = loop.create_task(app.connections.accept(listener, runner.server))

    async def shut_down() -> None:
        accepting.cancel()
        await asyncio.wait([accepting])
        listener.close()
        await runner.cleanup()

    thread = threading.Thread(target=loop.run_forever, name="sparse-kv-http", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        asyncio.run_coroutine_threadsafe(shut_down(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
