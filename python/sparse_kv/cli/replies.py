"""Replying to the messages of `chat`, and printing the replies."""

import contextlib
import dataclasses
from typing import Any

from sparse_kv.chat.messages import Message
from sparse_kv.cli.conversation import converse
from sparse_kv.cli.output import note, show, show_aside
from sparse_kv.engine.request import ContextLengthError
from sparse_kv.engine.sampling import SamplingParams
from sparse_kv.llm import LLM

ANSWER_ROOM = 256  # tokens that are kept free for an answer without --max-new-tokens, or half of a small context


class Replies:
    """One run of `chat`. Answers go to standard output, and reasoning to standard error."""

    def __init__(self, llm: LLM, params: SamplingParams, system: str | None) -> None:
        self._llm, self._params, self._context = llm, params, llm._engine.plan.max_model_len
        self._opening = [{"role": "system", "content": system}] if system else []
        self._room = params.max_tokens or min(ANSWER_ROOM, self._context // 2)

    def run(self) -> None:
        self._check("?", [])  # so that a model that cannot chat is refused before anything is typed
        for reply in converse(self._check, self._reply, has_document=False):
            if reply["finish_reason"] == "length":
                limit = self._params.max_tokens
                note(f"The answer stopped at {f'--max-new-tokens ({limit})' if limit else 'the end of the context'}.")

    def _messages(self, text: str, history: list[Message]) -> list[Message]:
        return [*self._opening, *history, {"role": "user", "content": text}]

    def _check(self, text: str, history: list[Message]) -> None:
        params = dataclasses.replace(self._params, max_tokens=self._room)
        try:
            self._llm.stream_chat(self._messages(text, history), params).close()  # it checks before it starts
        except ContextLengthError as error:
            raise ValueError(
                f"the message and its answer take at least {error.prompt_tokens + self._room:,} tokens, and the "
                f"context is {self._context:,}; raise --context, or lower --max-new-tokens"
            ) from None

    def _reply(self, text: str, history: list[Message]) -> dict[str, Any]:
        messages, reasoning = self._messages(text, history), False
        with contextlib.closing(self._llm.stream_chat(messages, self._params)) as events:
            for event in events:
                if reasoning and event["type"] != "reasoning":
                    note("\n")
                if reasoning := event["type"] == "reasoning":
                    show_aside(event["text"])
                elif event["type"] == "text":
                    show(event["text"])
        show("\n")
        answer = {"role": "assistant", "content": event["text"], "reasoning_content": event["reasoning"]}
        history += [messages[-1], answer]
        return event
