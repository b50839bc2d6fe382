"""The text that stands for each part of a message, also for the parts that a text model cannot take."""

import json
from collections.abc import Mapping
from typing import Any

from sparse_kv.chat.schemas import at

TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
MEDIA = {  # by a word in the part's type
    "image": "An image",
    "screenshot": "An image",
    "audio": "Audio",
    "video": "A video",
    "file": "A file",
    "document": "A file",
}
NOT_MEDIA = ("file_search_call", "create_file", "update_file", "delete_file")
# Fields that mean nothing to a model, or change from one request to the next.
OPAQUE = {"id", "call_id", "tool_use_id", "status", "cache_control", "signature", "fingerprint"}


def medium_of(part: Mapping[str, Any]) -> str | None:
    """Names what a part holds, if that is nothing that a text model can read."""
    words = str(part.get("type")).split("_")
    if at(part, "source", "type") in ("text", "content") or part.get("type") in NOT_MEDIA:
        return None
    return next((MEDIA[word] for word in words if word in MEDIA), None)


def text_of(part: Any) -> str:
    """Returns a part as text: its own, a note in the place of an image or a file, or else its fields as JSON."""
    if isinstance(part, list):
        return "\n".join(map(text_of, part))
    if not isinstance(part, Mapping):
        return "" if part is None else str(part)
    if medium := medium_of(part):
        return f"[{medium} was here. You cannot see it, since you read only text.]"
    if (kind := part.get("type")) in TEXT_TYPES:
        return text_of(part.get("text", part.get("refusal")))
    if kind == "tool_reference":
        return f"[The tool {part.get('tool_name')} is available.]"
    if kind == "document":
        pieces = [part.get("title"), part.get("context"), at(part, "source", "data"), at(part, "source", "content")]
    elif kind in ("search_result", "compaction") and part.get("content"):
        pieces = [part.get("title"), part.get("source"), part["content"]]
    else:
        return json.dumps(readable(part), ensure_ascii=False, default=str)
    return text_of([piece for piece in pieces if piece])


def readable(value: Any) -> Any:
    """Returns JSON data without its ids, its encrypted fields and its media."""
    if isinstance(value, Mapping):
        if medium_of(value):
            return text_of(value)
        kept = (key for key in value if key not in OPAQUE and not str(key).startswith("encrypted_"))
        return {key: readable(value[key]) for key in kept if value[key] is not None}
    return [readable(item) for item in value] if isinstance(value, list) else value
