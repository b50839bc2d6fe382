"""Sharing the engine's time between long prompts and everybody else."""

from collections.abc import Sequence

from sparse_kv.engine.outputs import RequestOutput

CHUNK_SECONDS = 1.0  # that a step of prompt tokens should take, while others wait for it
DECODE_SHARE = 0.5  # of the time that a prompt's chunk took, given to running answers before the next chunk
FIRST_CHUNK = 256  # tokens, until the speed is known
# Chunks shrink to this part of a full step at most. Each has a fixed cost: it goes over all the earlier tokens.
SMALLEST_PART = 32


class Pacer:
    """Sizes chunks by the time that earlier ones took. A prompt that is alone keeps full chunks, which are quicker."""

    def __init__(self, step_tokens: int) -> None:
        self._fewest, self._tokens = max(1, step_tokens // SMALLEST_PART), FIRST_CHUNK
        self.contended = False  # several requests have met since there last was no prompt to read
        self.owed_seconds = 0.0  # to the running answers

    @property
    def prompt_tokens(self) -> int | None:
        """The limit on the next step's prompt tokens, if there is one."""
        return max(self._fewest, self._tokens) if self.contended else None

    def record(self, outputs: Sequence[RequestOutput], seconds: float, decode_only: bool) -> None:
        """Learns from a step."""
        if decode_only:
            self.owed_seconds -= seconds
            return
        reading = any(not output.token_ids and not output.finish_reason for output in outputs)
        self.contended, self.owed_seconds = self.contended and reading, DECODE_SHARE * seconds * reading
        if (tokens := sum(output.prefill_tokens for output in outputs)) and seconds > 0:
            # A quick step of a few tokens is mostly overhead, and does not show that more would be slow.
            fitting = int(tokens * CHUNK_SECONDS / seconds)
            self._tokens = fitting if seconds > CHUNK_SECONDS else max(self._tokens, fitting)
