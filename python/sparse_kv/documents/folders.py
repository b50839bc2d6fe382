"""Which files of a folder are a user's documents."""

import contextlib
import logging
import os
import re
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from sparse_kv.documents.text import composed, normalized

logger = logging.getLogger("sparse_kv")

# A repository's own config could otherwise name a program for git to run.
LS_FILES = ("git", "-c", "core.fsmonitor=false", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")  # they would point git at a hook's repository


class FolderWalk:
    """Lists folders' files by name, and counts in `skipped` what it leaves out, by the reason.

    Inside a repository, git says which files are ignored. Elsewhere, and in an ignored folder that was asked for, the
    .gitignore files in the folder do.

    No link is followed: one that leads outside was not asked for, and any other would bring a file twice.
    """

    def __init__(self, base: str, include: Sequence[str], exclude: Sequence[str]) -> None:
        """A pattern may start from the folder that is listed, or from `base`."""
        self._base, self.skipped = base, Counter[str]()
        self._include = _patterns("--include", include) if include else None
        self._exclude = _patterns("--exclude", exclude)

    def files(self, folder: str) -> Iterator[str]:
        """Yields the paths under an absolute one."""
        pending: list[tuple[str, bool, set[str], dict[str, GitIgnoreSpec]]] = [(folder, True, set(), {})]
        while pending:
            path, is_folder, listed, specs = pending.pop()
            if not is_folder:
                yield path
                continue
            if path == folder or os.path.exists(os.path.join(path, ".git")):
                listed, specs = _listed_by_git(path), {}
            if not listed and (ignore_file := Path(path, ".gitignore")).is_file():
                specs = {path: _read_spec(ignore_file)} | specs
            with os.scandir(path) as listing:
                entries = sorted(listing, key=lambda entry: normalized(entry.name), reverse=True)
            for entry in entries:
                ignored = composed(entry.path) not in listed if listed else _ignored(entry, specs)
                if reason := self._reason_to_skip(entry, folder, ignored):
                    self.skipped[reason] += 1
                else:
                    pending.append((entry.path, entry.is_dir(), listed, specs))

    def _reason_to_skip(self, entry: os.DirEntry[str], top: str, ignored: bool) -> str | None:
        if entry.name.startswith("."):
            return "hidden"
        if entry.is_symlink():
            return "linked"
        if ignored:
            return "ignored"
        names = [_below(start, entry) for start in (top, self._base)]
        if any(map(self._exclude.match_file, names)):
            return "excluded"
        if entry.is_file() and self._include is not None and not any(map(self._include.match_file, names)):
            return "excluded"
        if not (entry.is_dir() or entry.is_file()):
            return "binary"
        return None if os.access(entry, os.R_OK | os.X_OK * entry.is_dir()) else "unreadable"


def _patterns(option: str, lines: Sequence[str]) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(normalized(line).removeprefix("./") for line in lines)
    except ValueError as error:
        raise ValueError(f"{option} needs patterns as in .gitignore: {error}") from None


def _below(folder: str, entry: os.DirEntry[str]) -> str:
    """Returns an entry's path from a folder, as patterns take it: a folder's ends in a slash."""
    return normalized(entry.path[len(folder) :].lstrip("/")) + "/" * entry.is_dir()


def _listed_by_git(folder: str) -> set[str]:
    """Returns the paths of the files that git does not ignore, and of their folders. Outside a repository, none."""
    if not any((each / ".git").exists() for each in (Path(folder), *Path(folder).parents)):
        return set()
    environment = {name: value for name, value in os.environ.items() if name not in HOOK_VARIABLES}
    try:
        names = subprocess.run(LS_FILES, cwd=folder, env=environment, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        cause = os.fsdecode(getattr(error, "stderr", str(error))).partition("\n")[0]
        logger.warning("git cannot list %s (%s), so only the .gitignore files in that folder apply.", folder, cause)
        return set()
    paths = [Path(name) for name in os.fsdecode(names).split("\0")]
    return {composed(os.path.join(folder, each)) for path in paths for each in (path, *path.parents) if each.name}


def _read_spec(path: Path) -> GitIgnoreSpec:
    """Reads an ignore file as git does: as bytes, and passing over a line that is not valid."""
    spec = GitIgnoreSpec.from_lines([])
    for line in normalized(os.fsdecode(path.read_bytes())).removeprefix("\ufeff").split("\n"):
        with contextlib.suppress(ValueError):  # to pathspec, a/** would also match the folder a
            spec += GitIgnoreSpec.from_lines([re.sub(r"/\*\*(/?)$", r"/**/*\1", line)])
    return spec


def _ignored(entry: os.DirEntry[str], specs: dict[str, GitIgnoreSpec]) -> bool:
    """Returns the verdict of the last rule that matches, in the nearest ignore file that has one."""
    for folder, spec in specs.items():
        path = _below(folder, entry)
        for rule in reversed(spec.patterns):
            if _matches_itself(rule, path):
                return bool(rule.include)
    return False


def _matches_itself(rule: Any, path: str) -> bool:
    """pathspec also matches all that a matching folder holds, so that `!docs/` would bring back the logs there."""
    parent = path[: path.rstrip("/").rfind("/") + 1]
    if rule.pattern.endswith("/") and not path.endswith("/"):
        return False
    if "/" not in rule.pattern.rstrip("/ "):
        return bool(rule.match_file(path.removeprefix(parent)))
    return bool(rule.match_file(path)) and ("**/*" in rule.pattern or not rule.match_file(parent))
