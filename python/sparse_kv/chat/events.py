"""The one stream of events that an answer becomes."""

import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass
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


def as_message(events: Sequence[Event]) -> dict[str, Any]:
    """Joins an answer's events. Its "tool_calls" can go back into a conversation as they are."""
    calls = [asdict(event) for event in events if isinstance(event, ToolCall)]
    return {
        "text": "".join(event.text for event in events if isinstance(event, TextDelta)),
        "reasoning": "".join(event.text for event in events if isinstance(event, ReasoningDelta)),
        "tool_calls": [{"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": x} for x in calls],
        "finish_reason": next(event.reason for event in events if isinstance(event, Finish)),
    }
