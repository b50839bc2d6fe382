"""The loop that steps the engine, and the hand-over between its thread and the event loop."""

import asyncio
import concurrent.futures
import functools
import logging
import queue
import time
from collections.abc import Callable

from sparse_kv.core import interrupts
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.outputs import RequestOutput
from sparse_kv.engine.request import Request
from sparse_kv.engine.sampling import SamplingParams
from sparse_kv.engine.step_loop import StepLoop
from sparse_kv.server.errors import ApiError
from sparse_kv.server.generation import Generation
from sparse_kv.server.pacing import CHUNK_SECONDS, Pacer

logger = logging.getLogger("sparse_kv")
TURN_STEPS = 128  # after which a request gives its place in a full batch to one that waits
# Tokens that come faster than this go to the event loop together: each time that it wakes, the engine loses the GIL.
DELIVERY_SECONDS = 0.05
IDLE_SECONDS = 1.0  # between looks at the host's free memory and the disk, while there is no request
POLL_SECONDS = 0.1  # between looks at whether the client of a waiting `call` has left

Timed = tuple[RequestOutput, float, float]  # with the start and the end of its step


class _StepAbandoned(BaseException):
    """Undoes a long chunk, for a request that has arrived meanwhile. Like Ctrl-C, it fails no request."""


class EngineLoop:
    """Steps the engine on the thread that calls `run`. `submit` and `cancel` belong to the event loop."""

    def __init__(self, engine: Engine, loop: asyncio.AbstractEventLoop) -> None:
        self._engine, self._loop = engine, loop
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.failed = False  # not even one token can be computed
        self._wanted = False  # a request or a stop is among the commands
        # The event loop's:
        self._generations: dict[int, Generation] = {}
        self._closed = False
        # The engine thread's:
        self._steps = StepLoop(engine)
        self._unsent: list[Timed] = []
        self._sent_at = 0.0
        self._pacer = Pacer(engine.plan.step_tokens)
        self._trial: Request | None = None  # the latest
        engine.scheduler.turn_steps = TURN_STEPS

    def submit(self, generation: Generation) -> None:
        if self._closed:
            raise _shutting_down()
        self._generations[generation.request.id], generation.queued_at = generation, time.monotonic()
        self._commands.put(functools.partial(self._steps.add, generation.request))
        self._wanted = True

    def cancel(self, generation: Generation) -> None:
        """Ends a request before the next step, unless it has ended. What it has read stays cached."""
        if self._generations.pop(generation.request.id, None) is not None:
            generation.outcome = generation.outcome or "cancelled"
            self._commands.put(functools.partial(self._steps.abort, generation.request.id))

    def call(self, function: Callable[[], None]) -> None:
        """Runs a function on the engine's thread, between steps. A worker thread calls this, and waits for the end."""
        done = concurrent.futures.Future[None]()

        def run() -> None:
            try:
                function()
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        self._commands.put(run)
        self._wanted = True
        while concurrent.futures.wait([done], POLL_SECONDS).not_done:
            interrupts.check()
        done.result()

    def stop(self) -> None:
        """Makes `run` return soon. Any thread, or a signal handler, may call this."""
        self._commands.put(None)
        self._wanted = True

    def run(self) -> None:
        """Steps the engine until `stop`. It raises RuntimeError if the engine has failed for good."""
        while self._run_once():
            pass

    def close(self) -> None:
        """Fails the requests in progress, and refuses new ones. Any thread may call this."""
        self._loop.call_soon_threadsafe(self._close)

    def _run_once(self) -> bool:
        try:
            self._wanted = False
            if self._engine.has_work and self._commands.empty():
                self._step()
                return True
            self._send()
            try:
                command = self._commands.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                command = self._idle
            if command is None:
                return False
            command()
        except Exception as error:  # no single request caused it, so the same step would fail again
            self._recover(error)
        return True

    def _recover(self, error: Exception) -> None:
        """Drops the requests of a failed step, and tries one token. If that fails too, only a new process can help."""
        failed, trial = list(self._engine.scheduler.running or self._steps.receivers), self._trial
        logger.exception("the engine failed; dropping %d requests", len(failed))  # those in the queue had no part
        self._send()
        self._loop.call_soon_threadsafe(self._fail, failed, ApiError(500, f"the engine failed: {error}"))
        try:
            if trial is not None and trial.id in failed and not trial.output:
                raise error
            for request_id in failed:
                self._steps.abort(request_id)
            self._start_trial()
        except Exception:
            self.failed = True
            raise RuntimeError(f"the engine fails at every step, so the server needs a restart: {error}") from error

    def _start_trial(self) -> None:
        """Asks for one token, which shows whether a failure came from its requests or from the engine."""
        if self._trial is None or self._trial.id not in self._steps.receivers:
            self._trial = self._engine.new_request([0], SamplingParams(temperature=0, max_tokens=1))
            self._steps.add(self._trial, self._end_trial)

    def _end_trial(self, output: RequestOutput) -> None:
        """Takes the trial's result. An error that fails requests one by one, such as a lack of memory, may pass."""
        if output.error is not None and not self.failed:
            logger.error("every request fails: %s", output.error)
        self.failed = output.error is not None

    def _idle(self) -> None:
        self._pacer.contended = False
        self._engine.tidy()
        if self.failed:
            self._start_trial()

    def _step(self) -> None:
        decoding, start = sum(x.is_decoding for x in self._engine.scheduler.running.values()), time.monotonic()
        pacer, prompts = self._pacer, len(self._steps.receivers) > decoding
        pacer.contended |= len(self._steps.receivers) > 1
        self._engine.scheduler.prompt_tokens, decode_only = pacer.prompt_tokens, pacer.owed_seconds > 0 and decoding > 0

        def poll() -> None:
            waits = self._wanted and not self._commands.empty()
            if waits and prompts and not pacer.contended and time.monotonic() - start > CHUNK_SECONDS:
                raise _StepAbandoned

        try:
            with interrupts.polling(poll):
                outputs, end = self._steps.step(decode_only=decode_only), time.monotonic()
        except _StepAbandoned:
            pacer.contended = True  # so a prompt loses one chunk at most
            return
        self._unsent += [(output, start, end) for output in outputs]
        # A prompt's next chunk may take long.
        if prompts or end - self._sent_at >= DELIVERY_SECONDS or any(output.finish_reason for output in outputs):
            self._send()
        pacer.record(outputs, end - start, decode_only)
        clients = [output for output in outputs if self._trial is None or output.request_id != self._trial.id]
        if any(output.error or (self.failed and output.token_ids) for output in clients):
            self._start_trial()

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
                if generation.successor is not None and generation.outcome in ("stop", "length"):
                    self.submit(generation.successor)

    def _fail(self, request_ids: list[int], error: ApiError) -> None:
        for request_id in request_ids:
            if generation := self._generations.pop(request_id, None):
                generation.fail(error)

    def _close(self) -> None:
        self._closed = True
        self._fail(list(self._generations), _shutting_down())


def _shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down; send the request again after it restarts")
