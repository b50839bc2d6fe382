"""Writing users' files, and listing those that are read."""

import os

from sparse_kv.documents.sources import Selection, gather


def write(files):
    for name, content in files.items():
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        with open(name, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)


def names(*paths, **patterns):
    return [file.entry.name for file in gather(Selection(paths, **patterns)).files]
