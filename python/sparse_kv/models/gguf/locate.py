"""Finding the files that a GGUF model's name stands for, on disk or on the hub."""

import functools
import os
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

ON_HUB = re.compile(r"([\w.-]+/[\w.-]+):([\w.-]+)")
# The end of a file's name, with the number of its part and the count of parts if it is split.
ENDING = re.compile(r"(?:-(\d{5})-of-(\d{5}))?(\.gguf)$", re.IGNORECASE)
# Files that are published beside a model: vision towers, draft heads and calibration data.
COMPANIONS = re.compile(r"mmproj|(^|/)(mtp-|imatrix)", re.IGNORECASE)
# The name of a file that holds only an MTP head, less its ending. The type is optional.
HEAD = re.compile(r"mtp-(?P<model>.+?)(?:[-._](?:UD-)?(?:B?F|[IT]?Q|MXFP)(?P<bits>\d+)\w*)?", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    """Returns whether a model's name is a GGUF file or REPOSITORY:TYPE. Ollama's files have no ending."""
    if os.path.isfile(name) and not ENDING.search(name):
        with open(name, "rb") as file:
            return file.read(4) == b"GGUF"
    return not os.path.isdir(name) and bool(ENDING.search(name) or ON_HUB.fullmatch(name))


def paths_of(name: str) -> list[str]:
    """Returns the path of each part of a model, in order. Those on the hub are downloaded."""
    if not (on_hub := _on_hub(name)):
        return _parts(name)
    return _download(name, on_hub[1], _choose(on_hub[1], on_hub[2], _listing(name, on_hub[1])))


def head_beside(name: str) -> str | None:
    """Returns the path of the `mtp-` file that is published with a model, if any. One on the hub is downloaded."""
    if not (on_hub := _on_hub(name)):
        folder = Path(name).parent
        return _choose_head(name, [str(path) for each in (folder, folder / "MTP") for path in each.glob("*")])
    files = _listing(name, on_hub[1])
    head = _choose_head(_choose(on_hub[1], on_hub[2], files), files)
    return head and _download(name, on_hub[1], head)[0]


def _on_hub(name: str) -> re.Match[str] | None:
    return None if os.path.exists(name) else ON_HUB.fullmatch(name)


def _parts(name: str) -> list[str]:
    ending = ENDING.search(name)
    if not ending or not int(ending[2] or 0):
        return [name]
    return [f"{name[: ending.start()]}-{i + 1:05}-of-{ending[2]}{ending[3]}" for i in range(int(ending[2]))]


@functools.cache
def _listing(name: str, repository: str) -> list[str]:
    try:
        return huggingface_hub.list_repo_files(repository)
    except Exception as error:  # the HTTP library's errors have no base in common with the hub's
        if not (files := _cached(repository)):
            raise _unavailable(name, error) from error
        return files


@functools.cache  # so that the config and the weights come from the same revision
def _download(name: str, repository: str, file: str) -> list[str]:
    try:
        return [huggingface_hub.hf_hub_download(repository, part) for part in _parts(file)]
    except Exception as error:
        raise _unavailable(name, error) from error


def _cached(repository: str) -> list[str]:
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    return [str(path.relative_to(each)) for each in snapshots.glob("*") for path in each.rglob("*.gguf")]


def _choose(repository: str, kind: str, files: list[str]) -> str:
    """Returns the one file whose name ends with a type. Q4_K_M means UD-Q4_K_M only where it has no plain file."""
    models = {ENDING.sub("", file): file for file in files if ENDING.search(file) and not COMPANIONS.search(file)}
    if not models:
        raise OSError(f"{repository} has no model in a GGUF file; leave out ':{kind}'")
    found = [stem for stem in models if re.search(rf"(^|[-._/]){re.escape(ENDING.sub('', kind))}$", stem, re.I)]
    found = [stem for stem in found if not stem.upper().endswith(f"UD-{kind.upper()}")] or found
    if len(found) == 1:
        return models[found[0]]
    names = ", ".join(sorted(os.path.basename(stem) for stem in found or models))
    count = "several GGUF files" if found else "no GGUF file"
    raise OSError(f"{repository} has {count} of the type {kind}; after the colon, give the end of one of: {names}")


def _choose_head(model: str, files: list[str]) -> str | None:
    """Returns the head that is named after most of a model's name, in the type with the fewest bits."""
    stem, ranked = ENDING.sub("", os.path.basename(model)), []
    for file in filter(ENDING.search, files):
        head = HEAD.fullmatch(ENDING.sub("", os.path.basename(file)))
        if head and re.match(rf"{re.escape(head['model'])}($|[-._])", stem, re.IGNORECASE):
            ranked.append((-len(head["model"]), int(head["bits"] or 32), file))
    return min(ranked)[-1] if ranked else None


def _unavailable(name: str, error: Exception) -> OSError:
    cause = " ".join(str(error).split())
    return OSError(f"model is '{name}', and could not be downloaded ({cause}); check the name and the connection")
