"""The loop that steps the engine, and the hand-over between its thread and the event loop."""

import asyncio
import functools
import logging
import queue
import time
from collections.abc import Callable

from sparse_kv.engine.engine import Engine
from sparse_kv.engine.outputs import RequestOutput
from sparse_kv.engine.step_loop import StepLoop
from sparse_kv.server.errors import ApiError
from sparse_kv.server.generation import Generation

logger = logging.getLogger("sparse_kv")
DECODE_SHARE = 0.5  # of the time that a prompt's chunk took, given to running answers before the next chunk
# Tokens that come faster than this go to the event loop together: each time that it wakes, the engine loses the GIL.
DELIVERY_SECONDS = 0.05
IDLE_SECONDS = 1.0  # between looks at the host's free memory, while there is no request

Timed = tuple[RequestOutput, float, float]  # with the start and the end of its step


class EngineLoop:
    """Steps the engine on the thread that calls `run`. `submit` and `cancel` belong to the event loop."""

    def __init__(self, engine: Engine, loop: asyncio.AbstractEventLoop) -> None:
        self._engine, self._loop = engine, loop
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # The event loop's:
        self._generations: dict[int, Generation] = {}
        self._closed = False
        # The engine thread's:
        self._steps = StepLoop(engine)
        self._unsent: list[Timed] = []
        self._sent_at = 0.0
        self._decode_seconds = 0.0  # what running answers are still owed

    def submit(self, generation: Generation) -> None:
        if self._closed:
            raise _shutting_down()
        self._generations[generation.request.id] = generation
        self._commands.put(functools.partial(self._steps.add, generation.request))

    def cancel(self, generation: Generation) -> None:
        """Ends a request before the next step, unless it has ended. What it has read stays cached."""
        if self._generations.pop(generation.request.id, None) is not None:
            generation.outcome = generation.outcome or "cancelled"
            self._commands.put(functools.partial(self._steps.abort, generation.request.id))

    def stop(self) -> None:
        """Makes `run` return after its current step. Any thread, or a signal handler, may call this."""
        self._commands.put(None)

    def run(self) -> None:
        while self._run_once():
            pass

    def close(self) -> None:
        """Fails the requests in progress, and refuses new ones. Any thread may call this."""
        self._loop.call_soon_threadsafe(self._close)

    def _run_once(self) -> bool:
        try:
            if self._engine.has_work and self._commands.empty():
                self._step()
                return True
            self._send()
            try:
                command = self._commands.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                command = self._engine.follow_free_memory
            if command is None:
                return False
            command()
        except Exception as error:  # no single request caused it, so the same step would fail again
            failed = list(self._engine.scheduler.running or self._steps.receivers)  # those in the queue had no part
            logger.exception("the engine failed; dropping %d requests", len(failed))
            self._send()
            self._loop.call_soon_threadsafe(self._fail, failed, ApiError(500, f"the engine failed: {error}"))
            for request_id in failed:
                self._steps.abort(request_id)
        return True

    def _step(self) -> None:
        decoding, start = sum(x.is_decoding for x in self._engine.scheduler.running.values()), time.monotonic()
        prompts, decode_only = len(self._steps.receivers) > decoding, self._decode_seconds > 0 and decoding > 0
        outputs, end = self._steps.step(decode_only=decode_only), time.monotonic()
        self._unsent += [(output, start, end) for output in outputs]
        # A prompt's next chunk may take long.
        if prompts or end - self._sent_at >= DELIVERY_SECONDS or any(output.finish_reason for output in outputs):
            self._send()
        if decode_only:
            self._decode_seconds -= end - start
        else:
            reading = any(not output.token_ids and not output.finish_reason for output in outputs)
            self._decode_seconds = DECODE_SHARE * (end - start) if reading else 0.0

    def _send(self) -> None:
        if self._unsent:
            self._loop.call_soon_threadsafe(self._deliver, self._unsent)
            self._unsent, self._sent_at = [], time.monotonic()

    def _deliver(self, outputs: list[Timed]) -> None:
        for output, start, end in outputs:
            if generation := self._generations.get(output.request_id):
                generation.put(output, start, end)
                if generation.outcome:
                    self.cancel(generation)

    def _fail(self, request_ids: list[int], error: ApiError) -> None:
        for request_id in request_ids:
            if generation := self._generations.pop(request_id, None):
                generation.fail(error)

    def _close(self) -> None:
        self._closed = True
        self._fail(list(self._generations), _shutting_down())


def _shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down; send the request again after it restarts")
