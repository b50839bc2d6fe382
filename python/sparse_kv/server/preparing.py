"""Turning bodies into prompts on worker threads. That work is bounded, and ends when its client leaves."""

import asyncio
import re
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor
from types import FrameType
from typing import Any, TypeVar

from sparse_kv.core import interrupts
from sparse_kv.engine.request import ContextLengthError
from sparse_kv.server.errors import ApiError, PromptTooLong, TooMuch

MAX_MESSAGES = 16384
MAX_CONTAINERS = 131072  # JSON objects and lists
MAX_SECONDS = 20.0  # of CPU time for one body. Some templates take time in the square of the number of messages.
TRACED_FROM = 2048  # containers. A smaller body's template ends soon anyway, and tracing would slow it down.
JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
T = TypeVar("T")


class _Stopped(BaseException):
    """Ends a body's preparation. It passes the handlers that take a template's exceptions for refusals."""


async def prepared(workers: Executor, handle: Callable[[bytes], T], data: bytes) -> T:
    """Passes a body to `handle` in a worker thread, and words its errors as refusals."""
    left = threading.Event()
    try:
        return await asyncio.wrap_future(workers.submit(_run, handle, data, left))
    except ContextLengthError as error:
        raise PromptTooLong(error.prompt_tokens, error.limit) from None
    except (ValueError, TypeError) as error:
        raise ApiError(400, str(error)) from None
    finally:
        left.set()


def _run(handle: Callable[[bytes], T], data: bytes, left: threading.Event) -> T:
    deadline, tracer = time.monotonic() + MAX_SECONDS, sys.gettrace()
    cpu_deadline = time.thread_time() + MAX_SECONDS

    def poll() -> None:
        if left.is_set() or (time.monotonic() > deadline and time.thread_time() > cpu_deadline):  # the first is cheaper
            raise _Stopped

    if _checked_containers(data) >= TRACED_FROM:
        sys.settrace(_check_in_templates)
    try:
        with interrupts.polling(poll):
            return handle(data)
    except _Stopped:
        raise TooMuch(f"rendering and tokenizing the body takes over {MAX_SECONDS:g} s") from None
    finally:
        sys.settrace(tracer)


def _check_in_templates(frame: FrameType, *_: Any) -> None:
    """Polls at each of a template's calls into Jinja, which has no other way to stop one."""
    if frame.f_globals.get("__name__") == "jinja2.sandbox":
        interrupts.check()


def _checked_containers(data: bytes) -> int:
    """Counts a body's objects and lists without parsing it, and refuses one with too many, or too many messages."""
    if (messages := data.count(b'"role"')) > MAX_MESSAGES:  # inside a string, its quotes would be escaped
        raise TooMuch(f"the body has {messages:,} messages, and may have {MAX_MESSAGES:,}")
    if (count := data.count(b"{") + data.count(b"[")) >= TRACED_FROM:
        bare = JSON_STRING.sub(b"", data)
        count = bare.count(b"{") + bare.count(b"[")
    if count > MAX_CONTAINERS:
        raise TooMuch(f"the body has {count:,} objects and lists, and may have {MAX_CONTAINERS:,}")
    return count
