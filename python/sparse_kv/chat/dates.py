"""The date that a chat template writes, pinned so that a conversation's first tokens do not change at midnight."""

import contextlib
import functools
import json
import logging
import os
import threading
from datetime import datetime
from typing import Any

import xxhash

from sparse_kv.chat.messages import Message

logger = logging.getLogger("sparse_kv")

FILE_NAME = "chat-dates.txt"
MAX_PINS = 4096
LONG = 2048  # characters of an opening that are worth an older date
LONG_DAYS, SHORT_DAYS = 7, 1


class DatePins:
    """Chooses each conversation's date, and keeps the choices in `folder` as hashes and dates, one a line.

    A conversation under way keeps its date. A new one gets today's, unless an earlier one began with the same text
    recently: the cache then probably holds that text behind the earlier date, and today's follows that text.
    """

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self._path = None if folder is None else os.path.join(os.path.expanduser(folder), FILE_NAME)
        self._pins: dict[str, datetime] = {}
        self._lock, self._lines = threading.Lock(), 0
        if self._path is not None:
            with contextlib.suppress(OSError), open(self._path, errors="replace") as file:
                for line in file:
                    self._lines += 1
                    with contextlib.suppress(ValueError):  # a line that a kill cut short
                        key, date = line.split()
                        self._keep(key, datetime.strptime(date, "%Y-%m-%dT%H:%M:%S"))

    def dated(self, messages: list[Message], tools: Any) -> tuple[datetime, list[Message]]:
        """Returns the template's date and the messages, whose opening ends with the true date if that differs."""
        answer = next((i for i, message in enumerate(messages) if message["role"] == "assistant"), len(messages))
        opening = json.dumps(tools) + "".join(message["content"] for message in messages[:answer])
        conversation, start = _key("conversation", opening), _key("start", opening[:LONG])
        now = datetime.now().replace(microsecond=0)
        with self._lock:
            date = self._pins.get(conversation) if answer < len(messages) else None
            if date is None:
                date = self._pins.get(start, now)
                if abs(now.date() - date.date()).days > (LONG_DAYS if len(opening) >= LONG else SHORT_DAYS):
                    date = now
                self._pin(start, date)
                if date.date() != now.date():
                    self._pin(_key(date.isoformat(), conversation), now)
            self._pin(conversation, date)
            if (begun := self._pins.get(key := _key(date.isoformat(), conversation))) is not None:
                self._keep(key, begun)
        if begun is None or not answer:
            return date, messages
        last = messages[answer - 1]
        told = last | {"content": f"{last['content']}\n\n(The date given earlier is wrong. Today is {begun:%Y-%m-%d}.)"}
        return date, [*messages[: answer - 1], told, *messages[answer:]]

    def _keep(self, key: str, date: datetime) -> None:
        self._pins.pop(key, None)
        self._pins[key] = date
        if len(self._pins) > MAX_PINS:
            del self._pins[next(iter(self._pins))]

    def _pin(self, key: str, date: datetime) -> None:
        known = self._pins.get(key) == date
        self._keep(key, date)
        if known or self._path is None:
            return
        rewrite = self._lines >= 2 * MAX_PINS
        pins = self._pins if rewrite else {key: date}
        self._lines = len(pins) + (0 if rewrite else self._lines)
        try:
            with open(self._path, "w" if rewrite else "a", opener=functools.partial(os.open, mode=0o600)) as file:
                file.writelines(f"{key} {date.isoformat()}\n" for key, date in pins.items())
        except OSError as error:
            logger.warning("A conversation's date was not saved, so a restart may read it again: %s", error)


def _key(kind: str, text: str) -> str:
    return xxhash.xxh3_128_hexdigest((kind + text).encode(errors="replace"))
