"""An index that an engine has loaded for chats, and whose file may change meanwhile."""

import logging
import os

from sparse_kv.chat.processor import ChatProcessor
from sparse_kv.documents.index import Index
from sparse_kv.engine.engine import Engine

logger = logging.getLogger("sparse_kv")
Stamp = tuple[int, ...]


class LoadedIndex:
    """An index in an engine's prefix cache. `chat` prepares the requests that start from its document.

    Only the engine's thread may make one, or call `reload` or `follow`.
    """

    def __init__(self, engine: Engine, chat: ChatProcessor, path: str | os.PathLike[str]) -> None:
        self._engine, self.chat, self.path = engine, chat, os.path.abspath(path)
        self._stamp: Stamp | None = None  # of the file that was last loaded, or found to be bad
        self._reported: Stamp | None = None
        if warning := self.reload().staleness():
            logger.warning("%s", warning)

    @property
    def changed(self) -> bool:
        """Whether the file has been written to, replaced or removed since it was last tried."""
        return _stamp_of(self.path) != self._stamp

    def reload(self) -> Index:
        """Loads the file as it is now, and returns its header. If that fails, `chat` keeps the earlier document."""
        stamp, index = _stamp_of(self.path), Index.finished(self.path)
        self.chat = self.chat.about(self._engine.load_prefix(self.path), self.path)
        self._stamp = stamp
        return index

    def follow(self) -> None:
        """Reloads the file if it has changed. One that cannot be loaded gets a single line in the log."""
        if (stamp := _stamp_of(self.path)) == self._stamp:
            return
        try:
            logger.info("%s has changed, and now has %s tokens.", self.path, f"{self.reload().tokens:,}")
        except (OSError, ValueError, MemoryError) as error:
            if stamp != self._reported:
                logger.warning("%s has changed, but the earlier index still answers: %s", self.path, error)
            self._reported = stamp
            if not isinstance(error, MemoryError):  # which passes when running requests end
                self._stamp = stamp


def _stamp_of(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
