"""Which files of a folder are a user's documents."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from sparse_kv.documents.text import decode, normalized


class Rule(NamedTuple):
    """One line of an ignore file."""

    folder: str  # that it starts from
    line: str
    spec: GitIgnoreSpec

    def verdict(self, path: str) -> bool | None:
        """Whether it ignores a path or brings it back, or None. A folder's path ends in a slash.

        pathspec lets a rule that matches a folder speak for all inside. In git it does not, or `!docs/` would bring
        back the logs there.
        """
        parent, slash, name = _below(self.folder, path).rstrip("/").rpartition("/")
        name += "/" * path.endswith("/")
        if "/" not in self.line.rstrip("/ "):
            return self.spec.check_file(name).include
        if parent and not self.line.endswith("**/*") and self.spec.check_file(parent + slash).include is not None:
            return None
        return self.spec.check_file(parent + slash + name).include


Rules = list[Rule]  # later ones win


class FolderWalk:
    """Lists folders' files by name, and counts in `skipped` what it leaves out, by the reason.

    No link is followed: one that leads outside was not asked for, and any other would bring a file twice.
    """

    def __init__(self, base: str, include: Sequence[str], exclude: Sequence[str]) -> None:
        """A pattern may start from the folder that is listed, or from `base`."""
        self._base, self.skipped = base, Counter[str]()
        self._include = _patterns("--include", include) if include else None
        self._exclude = _patterns("--exclude", exclude)

    def files(self, folder: str) -> Iterator[str]:
        """Yields the paths under an absolute one."""
        pending = [(folder, True, _rules_above(folder))]
        while pending:
            path, is_folder, rules = pending.pop()
            if not is_folder:
                yield path
                continue
            with os.scandir(path) as listing:
                entries = sorted(listing, key=lambda entry: normalized(entry.name), reverse=True)
            rules = rules + _rules_of(path, ".gitignore")
            for entry in entries:
                if reason := self._reason_to_skip(entry, folder, rules):
                    self.skipped[reason] += 1
                else:
                    pending.append((entry.path, entry.is_dir(), rules))

    def _reason_to_skip(self, entry: os.DirEntry[str], top: str, rules: Rules) -> str | None:
        if entry.name.startswith("."):
            return "hidden"
        if entry.is_symlink():
            return "linked"
        path = entry.path + "/" * entry.is_dir()
        if _ignored(path, rules):
            return "ignored"
        names = [_below(start, path) for start in (top, self._base)]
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


def _below(folder: str, path: str) -> str:
    return normalized(path[len(folder) :].lstrip("/"))


def _ignored(path: str, rules: Rules) -> bool:
    verdicts = (rule.verdict(path) for rule in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _rules_of(folder: str, name: str) -> Rules:
    if not (path := Path(folder, name)).is_file():
        return []
    rules = []
    for line in normalized(decode(str(path), path.read_bytes())).split("\n"):
        line += "/*" * line.endswith("/**")  # which matches what a folder holds, and not the folder
        with contextlib.suppress(ValueError):  # git passes over a line that is not valid
            rules.append(Rule(folder, line, GitIgnoreSpec.from_lines([line])))
    return [rule for rule in rules if any(pattern.include is not None for pattern in rule.spec.patterns)]


def _rules_above(folder: str) -> Rules:
    """Returns the rules of the repository that a folder lies in."""
    chain = [Path(folder), *Path(folder).parents]
    if (root := next((i for i, each in enumerate(chain) if (each / ".git").exists()), None)) is None:
        return []
    rules = _rules_of(str(chain[root]), ".git/info/exclude")
    rules += [rule for each in chain[root:0:-1] for rule in _rules_of(str(each), ".gitignore")]
    return rules
