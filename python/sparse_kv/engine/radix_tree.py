"""An index of token sequences by their prefixes, which holds shared tokens once."""

from collections.abc import Iterator, Reversible
from typing import NamedTuple

import numpy as np

NO_TOKENS = np.empty(0, np.int32)


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    """How many leading tokens two arrays share."""
    size = min(len(a), len(b))
    differs = a[:size] != b[:size]
    return first if size and differs[first := int(differs.argmax())] else size


class Match(NamedTuple):
    """A prefix of some tokens, and the key of a sequence that has it."""

    length: int = 0
    key: int | None = None


class _Node:
    """A run of tokens that the same sequences go through. Dicts stand for sets, with the latest key last."""

    def __init__(self, parent: "_Node | None", tokens: np.ndarray) -> None:
        self.parent, self.tokens = parent, tokens
        self.begin: int = parent.end if parent else 0
        self.children: dict[int, _Node] = {}  # by first token
        self.keys: dict[int, None] = {}
        self.ending: dict[int, None] = {}  # those that end with it
        self.marked: dict[int, None] = {}  # those with a checkpoint at its end

    @property
    def end(self) -> int:
        return self.begin + len(self.tokens)


class RadixTree:
    """Sequences of tokens under integer keys. A sequence can have *marks*: the lengths at which it has checkpoints."""

    def __init__(self) -> None:
        self._root = _Node(None, NO_TOKENS)
        self._last: dict[int, _Node] = {}

    def match(self, tokens: np.ndarray) -> tuple[Match, Match]:
        """Finds the longest prefix of `tokens` that a sequence has, and the longest at which one has a mark."""
        longest = marked = Match()
        for node, length in self._walk(tokens):
            longest = Match(length, next(reversed(node.keys)))
            if node.marked and length == node.end:
                longest = marked = Match(length, next(reversed(node.marked)))
        return longest, marked

    def marks(self, tokens: np.ndarray) -> set[int]:
        """The lengths of the prefixes of `tokens` at which some sequence has a mark."""
        return {length for node, length in self._walk(tokens) if node.marked and length == node.end}

    def add(self, key: int, source: Match, inherit_marks: bool = True) -> None:
        """Starts a sequence with a prefix of another, and with the marks that the other has in it."""
        self._end_at(key, self._root if source.key is None else self._node_ending_at(source.key, source.length))
        for node in self._path(key):
            node.keys[key] = None
            if inherit_marks and source.key in node.marked:
                node.marked[key] = None

    def extend(self, key: int, tokens: np.ndarray) -> None:
        """Appends tokens to a sequence."""
        node = before = self._last[key]
        while len(tokens):
            if (child := node.children.get(int(tokens[0]))) is None:
                child = node.children[int(tokens[0])] = _Node(node, tokens.copy())
            node = self._split(child, child.begin + common_prefix(child.tokens, tokens))
            node.keys[key], tokens = None, tokens[len(node.tokens) :]
        self._end_at(key, node)
        self._compact(before)

    def truncate(self, key: int, length: int) -> None:
        """Cuts a sequence short. With a length of 0 it is removed."""
        last = self._node_ending_at(key, length)
        dropped = [node for node in self._path(key) if node.begin >= length]
        self._end_at(key, last)
        for node in dropped:
            del node.keys[key]
            node.marked.pop(key, None)
            if not node.keys and node.parent:
                del node.parent.children[int(node.tokens[0])]
        for node in (*dropped, last):
            self._compact(node)
        if not length:
            del self._last.pop(key).ending[key]

    def mark(self, key: int, length: int, present: bool = True) -> None:
        node = self._node_ending_at(key, length)
        if present:
            node.marked[key] = None
        else:
            del node.marked[key]
            self._compact(node)

    def closest(self, key: int, among: Reversible[int] | None = None) -> Match:
        """Finds the other sequence, of these or of all, that shares the most with this one."""
        for node in self._path(key):
            candidates = reversed(node.keys if among is None else among)  # a node can have thousands of keys
            others = (other for other in candidates if other != key and other in node.keys)
            if (other := next(others, None)) is not None:
                return Match(node.end, other)
        return Match()

    def prefixes(self, key: int) -> list[int]:
        """The other sequences that are a prefix of this one, or equal to it."""
        return [other for node in self._path(key) for other in node.ending if other != key]

    def has_own_marks(self, key: int) -> bool:
        """Whether a sequence has a mark where no other has."""
        return any(len(node.marked) == 1 and key in node.marked for node in self._path(key))

    def _walk(self, tokens: np.ndarray) -> Iterator[tuple[_Node, int]]:
        """The nodes that `tokens` go into, each with the length that matches up to there."""
        node, length = self._root, 0
        while node.end == length < len(tokens) and (child := node.children.get(int(tokens[length]))):
            node, length = child, length + common_prefix(child.tokens, tokens[length:])
            yield node, length

    def _path(self, key: int) -> Iterator[_Node]:
        """A sequence's nodes, from its last to its first."""
        node = self._last[key]
        while node.parent is not None:
            yield node
            node = node.parent

    def _end_at(self, key: int, node: _Node) -> None:
        if key in self._last:
            del self._last[key].ending[key]
        self._last[key], node.ending[key] = node, None

    def _node_ending_at(self, key: int, length: int) -> _Node:
        return next((self._split(node, length) for node in self._path(key) if node.begin < length), self._root)

    def _split(self, node: _Node, length: int) -> _Node:
        """Returns a node that ends at `length`, which lies within this one."""
        if length == node.end or node.parent is None:
            return node
        head = _Node(node.parent, node.tokens[: length - node.begin].copy())
        node.parent.children[int(head.tokens[0])] = head
        node.parent, node.tokens, node.begin = head, node.tokens[length - node.begin :].copy(), length
        head.children, head.keys = {int(node.tokens[0]): node}, dict(node.keys)
        return head

    def _compact(self, node: _Node) -> None:
        """Joins a node to its only child, if nothing ends or is marked between them."""
        if node.parent is None or len(node.children) != 1 or node.ending or node.marked:
            return
        (child,) = node.children.values()
        child.parent, child.begin, child.tokens = node.parent, node.begin, np.concatenate([node.tokens, child.tokens])
        node.parent.children[int(node.tokens[0])], node.children = child, {}
