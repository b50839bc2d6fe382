"""Every name, parameter, default, command and flag of release c55cefb still works. The interface may only grow."""

import dataclasses
import enum
import json
from pathlib import Path
from typing import Annotated

import pytest
import typer

import sparse_kv
from release.signatures import command_breaks, commands, describe_command, describe_export, export_breaks

RELEASE = json.loads((Path(__file__).parents[2] / "data/release/signatures.json").read_text())


@pytest.mark.parametrize("name", RELEASE["exports"])
def test_an_export_takes_what_it_took(name):
    assert name in sparse_kv.__all__
    assert list(export_breaks(RELEASE["exports"][name], getattr(sparse_kv, name))) == []


@pytest.mark.parametrize("name", RELEASE["commands"])
def test_a_command_takes_what_it_took(name):
    assert list(command_breaks(RELEASE["commands"][name], commands()[name])) == []


# The rest tests the comparison itself.


def breaks(old, new):
    return bool(list(export_breaks(describe_export(old), new)))


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda a, b=1, *, c=2, **rest: 0, False),
        (lambda a=0, b=1, d=3, *, e=4, c=2, **others: 0, False),
        (lambda a, b=1, c=2, **rest: 0, False),
        (lambda a, b=2, *, c=2, **rest: 0, True),
        (lambda a, b=True, *, c=2, **rest: 0, True),
        (lambda a, b, *, c=2, **rest: 0, True),
        (lambda a, d=3, b=1, *, c=2, **rest: 0, True),
        (lambda x, b=1, *, c=2, **rest: 0, True),
        (lambda a, /, b=1, *, c=2, **rest: 0, True),
        (lambda a, *, b=1, c=2, **rest: 0, True),
        (lambda a, b=1, **rest: 0, True),
        (lambda a, b=1, *, c=2, d, **rest: 0, True),
        (lambda a, b=1, *, c=2: 0, True),
    ],
)
def test_parameters_may_only_grow(new, broken):
    assert breaks(lambda a, b=1, *, c=2, **rest: 0, new) == broken


def test_classes_may_only_grow():
    def made(fields="ab", frozen=False, **members):
        namespace = {"__module__": "sparse_kv", "run": lambda self, x=1: 0, "size": property(len), "flag": True}
        namespace = {name: value for name, value in (namespace | members).items() if value is not None}
        found = dataclasses.make_dataclass("A", [(name, int, 0) for name in fields], namespace=namespace, frozen=frozen)
        found.__module__ = "sparse_kv"
        return found

    assert not breaks(made(), made("abc", run=lambda self, x=1, y=2: 0, more=lambda self: 0))
    for new in (made("ba"), made("a"), made(frozen=True), made(run=None), made(run=lambda self: 0), made(flag=False)):
        assert breaks(made(), new)
    assert breaks(made(), made(size=lambda self: 0))
    old = enum.Enum("E", "A B")
    assert [breaks(old, enum.Enum("E", names)) for names in ("A B C", "A C B", "A")] == [False, True, True]


def test_commands_may_only_grow():
    def made(function):
        app = typer.Typer(add_completion=False)
        app.command()(function)
        return typer.main.get_command(app)

    count = Annotated[int, typer.Option("--count", "-c", min=1)]

    def old(file: str, n: count = 1): ...
    def grown(files: list[str], renamed: count = 1, more: bool = False): ...
    def other_default(file: str, n: count = 2): ...
    def lost_flag(file: str, n: Annotated[int, typer.Option("--count", min=1)] = 1): ...
    def narrower(file: str, n: Annotated[int, typer.Option("--count", "-c", min=1, max=9)] = 1): ...
    def more_arguments(file: str, other: str, n: count = 1): ...
    def required(file: str, more: Annotated[int, typer.Option()], n: count = 1): ...

    for new in (old, grown, other_default, lost_flag, narrower, more_arguments, required):
        assert bool(list(command_breaks(describe_command(made(old)), made(new)))) == (new not in (old, grown))
