"""One chat request, whichever API it came through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ChatRequest:
    """A conversation, and what its answer may be. `messages`, `tools` and `tool_choice` have OpenAI's chat shapes."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    json_schema: Mapping[str, Any] | None = None  # JSON mode is {"type": "object"}
    thinking: bool | None = None  # None leaves it to the template
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None  # the most tokens of reasoning
    verbosity: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False  # the last message is the assistant's, and the answer goes on from it
