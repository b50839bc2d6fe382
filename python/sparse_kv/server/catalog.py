"""The models that clients can name: the model itself, and the loaded indexes."""

import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence

from sparse_kv.chat.processor import ChatProcessor
from sparse_kv.documents.loaded import LoadedIndex
from sparse_kv.engine.engine import Engine
from sparse_kv.server.apis.body import Json

logger = logging.getLogger("sparse_kv")


class Catalog:
    """Finds what answers a request's `model`. It is made on the engine's thread, and then used from others."""

    def __init__(
        self,
        engine: Engine,
        chat: ChatProcessor,
        paths: Mapping[str, str],
        names: Sequence[str],
        on_engine_thread: Callable[[Callable[[], None]], None],
    ) -> None:
        """`paths` has the indexes' files, by name. `names` replace the model's own."""
        self._chat, self._names, self._on_engine_thread = chat, names or [engine.model.name], on_engine_thread
        self._context, self._created = engine.plan.max_model_len, int(time.time())
        self._indexes = {name: LoadedIndex(engine, chat, path) for name, path in paths.items()}
        self._aliases = {
            _loosely(alias): name
            for name, path in paths.items()
            for alias in (os.fspath(path), os.path.basename(path), name)
        }
        for name, index in self._indexes.items():
            logger.info("The model %r answers about a document of %s tokens.", name, f"{len(index.chat.document):,}")

    def name_of(self, model: str) -> str | None:
        """The listed name that a client means. An index also goes by its file's name, in any case, with `:latest`."""
        return model if model in self._indexes or model in self._names else self._aliases.get(_loosely(model))

    def resolve(self, model: str) -> tuple[str, ChatProcessor]:
        """The name and the processor that answer for `model`. It waits while an index whose file has changed loads."""
        if (name := self.name_of(model)) is None:
            return self._names[0], self._chat
        if (index := self._indexes.get(name)) is None:
            return name, self._chat
        if index.changed:
            self._on_engine_thread(index.follow)
        return name, index.chat

    def cards(self) -> dict[str, Json]:
        """Describes the model under each of its names, and then the indexes."""
        shared = {"object": "model", "created": self._created, "owned_by": "sparse-kv"}
        chats = dict.fromkeys(self._names, self._chat) | {name: index.chat for name, index in self._indexes.items()}
        return {
            name: {"id": name, **shared, "max_model_len": self._context - len(chat.document)}
            for name, chat in chats.items()
        }


def _loosely(name: str) -> str:
    return name.casefold().removesuffix(":latest")
