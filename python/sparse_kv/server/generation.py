"""A request in the engine, as the event loop sees it."""

import asyncio
import contextlib
import logging

from sparse_kv.engine.outputs import RequestOutput
from sparse_kv.engine.request import Request
from sparse_kv.server.errors import ApiError

logger = logging.getLogger("sparse_kv")
MAX_BACKLOG = 16384  # steps whose outputs a client has not read
PROGRESS_SECONDS = 10.0


class Backlog:
    """Holds the outputs for one reply until its handler takes them."""

    def __init__(self) -> None:
        self._outputs: list[RequestOutput] = []
        self._error: ApiError | None = None
        self._changed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._outputs)

    def put(self, output: RequestOutput) -> None:
        if self._error is None:
            self._outputs.append(output)
            self._changed.set()

    def fail(self, error: ApiError) -> None:
        self._error = self._error or error
        self._changed.set()

    async def take(self, timeout: float) -> list[RequestOutput]:
        """Returns the outputs that have arrived, after waiting up to `timeout` seconds for one."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._changed.wait()
        outputs, self._outputs = self._outputs, []
        if self._error is None:
            self._changed.clear()
        elif not outputs:
            raise self._error
        return outputs


class Generation:
    """Passes one prompt's outputs to its reply's backlog, and counts its tokens and times as they arrive."""

    def __init__(self, request: Request, backlog: Backlog) -> None:
        self.request, self.prompt_tokens, self.backlog = request, len(request.prompt), backlog
        self.successor: Generation | None = None  # a later prompt of the same list, which joins the queue after it
        self.cached_tokens = self.matched_tokens = self.read_tokens = self.output_tokens = 0
        self.outcome: str | None = None  # the engine's finish reason, "error" or "cancelled"
        self.queued_at = self.started_at = self.updated_at = self._reported_at = 0.0
        self.attended_share = 1.0  # of the tokens that its decode steps could have attended, once it has ended
        self.read_at = 0.0  # the end of the latest step that read the prompt

    def put(self, output: RequestOutput, step_start: float, step_end: float) -> None:
        if output.error is not None:
            self.fail(ApiError(500, f"the request failed: {output.error}"))
            return
        if len(self.backlog) >= MAX_BACKLOG:
            self.fail(ApiError(408, f"the client fell {MAX_BACKLOG:,} tokens behind in reading its answer"))
            return
        if not self.output_tokens:
            self._count_prompt(output, step_start, step_end)
        self.output_tokens += len(output.token_ids)
        self.updated_at, self.outcome = step_end, output.finish_reason
        if output.usage is not None:
            self.attended_share = output.usage.attended_share
        self.backlog.put(output)

    def fail(self, error: ApiError) -> None:
        self.outcome = "error"
        self.backlog.fail(error)

    def progress(self) -> dict[str, float]:
        """How far the prompt has been read, as llama.cpp's server words it."""
        counts = {"total": self.prompt_tokens, "cache": self.cached_tokens}
        processed, seconds = self.cached_tokens + self.read_tokens, self.read_at - self.started_at
        return counts | {"processed": processed, "time_ms": 1e3 * seconds}

    def timings(self) -> dict[str, float]:
        """The counts and times of a whole answer, likewise. The first token counts as a part of the reading."""
        seconds = self.updated_at - self.read_at
        return {
            "cache_n": self.cached_tokens,
            "prompt_n": self.read_tokens,
            "prompt_ms": self.progress()["time_ms"],
            "predicted_n": self.output_tokens,
            "predicted_ms": 1e3 * seconds,
            "predicted_per_second": (self.output_tokens - 1) / seconds if seconds > 0 else 0.0,
            "attended_share": self.attended_share,
        }

    def summary(self) -> str:
        """The request's line in the log."""
        if not self.started_at:
            return f"{self.prompt_tokens:,} prompt tokens, not started; {self.outcome}"
        match = "no divergence" if self.matched_tokens >= self.prompt_tokens else f"diverged at {self.matched_tokens:,}"
        return (
            f"{self.prompt_tokens:,} prompt tokens, {self.cached_tokens:,} cached ({match}), "
            f"{self.read_tokens:,} read{self._reading_speed()}; "
            f"{self.output_tokens:,} generated{_speed(self.output_tokens - 1, self.updated_at - self.read_at)}; "
            f"waited {max(self.started_at - self.queued_at, 0):.1f} s; {self.outcome}"
        )

    def _count_prompt(self, output: RequestOutput, step_start: float, step_end: float) -> None:
        self.started_at, self.read_at = self.started_at or step_start, step_end
        self.cached_tokens, self.matched_tokens = output.cached_tokens, output.matched_tokens
        done = min(output.computed_tokens, self.prompt_tokens)
        self.read_tokens = done - self.cached_tokens
        if done < self.prompt_tokens and step_end - (self._reported_at or self.queued_at) >= PROGRESS_SECONDS:
            self._reported_at = step_end
            progress = f"{done:,} of {self.prompt_tokens:,} prompt tokens{self._reading_speed()}"
            logger.info("request %d: reading, %s", self.request.id, progress)

    def _reading_speed(self) -> str:
        return _speed(self.read_tokens, self.read_at - self.started_at)


def _speed(tokens: int, seconds: float) -> str:
    return f" at {tokens / seconds:,.1f}/s" if tokens > 0 and seconds > 0 else ""
