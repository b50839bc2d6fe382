"""The loop that steps an engine, and hands each output to whoever added its request."""

from collections import deque
from collections.abc import Callable, Generator
from typing import Any

from sparse_kv.core import interrupts
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.outputs import RequestOutput
from sparse_kv.engine.request import Request


class StepLoop:
    """Drives an engine for `LLM`, the commands and the server. A receiver may call it again."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.receivers: dict[int, Callable[[RequestOutput], Any]] = {}  # of the requests that have not ended
        self._undelivered = deque[RequestOutput]()

    def add(self, request: Request, receive: Callable[[RequestOutput], Any] = lambda _: None) -> None:
        with interrupts.deferred():
            self._engine.add(request)
            self.receivers[request.id] = receive

    def abort(self, request_id: int) -> None:
        """Drops a request without another output, unless it has ended."""
        with interrupts.deferred():
            if self.receivers.pop(request_id, None) is not None:
                self._engine.abort(request_id)

    def step(self, *, decode_only: bool = False) -> list[RequestOutput]:
        """Takes a step, delivers its outputs, and returns them."""
        with interrupts.deferred():
            self._undelivered += (outputs := self._engine.step(decode_only=decode_only))
            while self._undelivered:
                output = self._undelivered.popleft()
                find = self.receivers.pop if output.finish_reason else self.receivers.get
                if receive := find(output.request_id, None):
                    receive(output)
        return outputs

    def run(self, *requests: Request) -> Generator[RequestOutput, None, None]:
        """Yields these requests' outputs until all have ended. It raises the first error, and drops the others then."""
        arrived, left = deque[RequestOutput](), len(requests)
        try:
            for request in requests:
                self.add(request, arrived.append)
            while left:
                while not arrived:
                    self.step()
                if (output := arrived.popleft()).error is not None:
                    raise output.error
                left -= output.finish_reason is not None
                yield output
        finally:
            for request in requests:
                self.abort(request.id)
