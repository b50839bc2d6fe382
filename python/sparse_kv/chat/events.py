"""The one stream of events that an answer becomes."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ReasoningDelta:
    """More of the model's reasoning."""

    text: str


@dataclass(frozen=True)
class TextDelta:
    """More of the answer."""

    text: str


@dataclass(frozen=True)
class ToolCall:
    """One whole call. A call is withheld until it is complete, so one that was cut off never appears."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Finish:
    """The last event. `reason` is "stop", "length" or "tool_calls"."""

    reason: str


Event = ReasoningDelta | TextDelta | ToolCall | Finish
