"""Describes the public interface as plain data, and finds what would break a caller of an earlier interface.

    python signatures.py > signatures.json

tests/data/release/signatures.json is that output from release c55cefb, less the breaks that CHANGELOG.md gives.
"""

import dataclasses
import enum
import inspect
import json
import math
from pathlib import PurePath

import typer

import sparse_kv
from sparse_kv.cli.main import app

SPECIAL_METHODS = ("__enter__", "__exit__", "__copy__", "__deepcopy__")


def describe_export(value):
    """A function's or a class's parameters, and a class's members, fields and exported bases."""
    if not inspect.isclass(value):
        return {"parameters": _parameters(value)}
    if issubclass(value, enum.Enum):
        return {"members": {name: {"value": repr(member.value)} for name, member in value.__members__.items()}}
    ours = [base for base in value.__mro__ if base.__module__.split(".")[0] == "sparse_kv"]
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    names = {name for base in ours for name in vars(base) if name[0] != "_" or name in SPECIAL_METHODS}
    return {
        "parameters": _parameters(value),
        "bases": [name for name in sparse_kv.__all__ if getattr(sparse_kv, name) in value.__mro__[1:]],
        "abstract": sorted(getattr(value, "__abstractmethods__", ())),
        "fields": [field.name for field in fields],
        "frozen": bool(fields) and value.__dataclass_params__.frozen,
        "members": {name: describe_member(value, name) for name in sorted(names - {field.name for field in fields})},
    }


def describe_member(owner, name):
    """A method's parameters as its caller sees them, a property's access, or a constant's value."""
    member, value = inspect.getattr_static(owner, name), getattr(owner, name)
    if isinstance(member, staticmethod | classmethod):
        return {"kind": "class method", "parameters": _parameters(value)}
    if inspect.isfunction(member):
        return {"kind": "method", "parameters": _parameters(member.__get__(owner))}
    if hasattr(member, "__get__"):
        return {"kind": "property", "writable": getattr(member, "fset", True) is not None}
    return {"value": repr(value.value if isinstance(value, enum.Enum) else value)}


def _parameters(function):
    """As Python writes them, without annotations: ["a", "b=1", "*", "c=2", "**rest"]."""
    factories = {}
    if dataclasses.is_dataclass(function):
        factories = {x.name: x.default_factory for x in dataclasses.fields(function) if callable(x.default_factory)}
    found, after_star = [], False
    for name, each in inspect.signature(function).parameters.items():
        if each.kind is each.KEYWORD_ONLY and not after_star:
            found.append("*")
        after_star |= each.kind in (each.KEYWORD_ONLY, each.VAR_POSITIONAL)
        default = factories[name]() if name in factories else each.default
        prefix = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        suffix = "/" if each.kind is each.POSITIONAL_ONLY else ""  # another name, since it is no keyword
        found.append(prefix + name + suffix + ("" if default is each.empty else f"={default!r}"))
    return found


def describe_command(command):
    """A command's arguments as a usage line gives them, and its options by each of their flags."""
    found = {"arguments": [], "options": {}}
    for each in command.params:
        if each.param_type_name == "argument":
            name = each.name if each.required else f"[{each.name}]"
            found["arguments"].append(name + "..." * (each.nargs == -1))
            continue
        default = str(each.default) if isinstance(each.default, PurePath) else each.default
        facts = {"default": default, "takes_value": not each.is_flag, "required": each.required}
        ranged = getattr(each, "type", each)  # older releases of typer keep the limits in click's type
        facts |= {end: limit for end in ("min", "max") if (limit := getattr(ranged, end, None)) is not None}
        found["options"] |= dict.fromkeys([*each.opts, *each.secondary_opts], facts)
    return found


def commands():
    """The command line's commands by name. "" is the program itself."""
    program = typer.main.get_command(app)
    return {"": program, **program.commands}


def parameter_breaks(old, new):
    """Why a call that suited the `old` parameters might fail or mean something else with the `new` ones."""
    (old_order, old_named, old_rest), (new_order, new_named, new_rest) = _split(old), _split(new)
    if new_order[: len(old_order)] != old_order or ("*" in old_rest and new_order != old_order):
        yield f"the positional parameters were {old_order}, and are {new_order}"
    for name, text in old_named.items():
        if name not in new_named:
            yield f"{name} is gone"
        elif "=" in text and new_named[name] != text:
            yield f"{text} is now {new_named[name]}"
    yield from (f"{name} is new and required" for name in new_named.keys() - old_named if "=" not in new_named[name])
    yield from (f"{stars} is gone" for stars in old_rest - new_rest)


def _split(parameters):
    """The positional names in order, each name's text, and which of * and ** take further arguments."""
    named = {text.partition("=")[0]: text for text in parameters if text[0] != "*"}
    positional = next((i for i, text in enumerate(parameters) if text[0] == "*"), len(parameters))
    rest = {"**" if text[1] == "*" else "*" for text in parameters if text[0] == "*" and text != "*"}
    return list(named)[:positional], named, rest


def export_breaks(old, value):
    """Why code that used the export described by `old` might break with `value`."""
    new = describe_export(value)
    if "parameters" in old:
        yield from parameter_breaks(old["parameters"], new["parameters"])
    if "fields" in old:
        if [name for name in new["fields"] if name in old["fields"]] != old["fields"]:
            yield f"the fields were {old['fields']}, and are {new['fields']}"
        if new["frozen"] and not old["frozen"]:
            yield "the fields can no longer be set"
        yield from (f"{name} is no longer a base" for name in old["bases"] if name not in new["bases"])
        yield from (f"{name} is newly abstract" for name in new["abstract"] if name not in old["abstract"])
    for name, member in old.get("members", {}).items():
        if hasattr(value, name):
            yield from (f"{name}: {why}" for why in _member_breaks(member, describe_member(value, name)))
        else:
            yield f"{name} is gone"


def _member_breaks(old, new):
    if (old.get("kind"), old.get("value")) != (new.get("kind"), new.get("value")):
        yield f"was {old}, and is {new}"
    elif "parameters" in old:
        yield from parameter_breaks(old["parameters"], new["parameters"])
    elif old.get("writable") and not new["writable"]:
        yield "can no longer be set"


def command_breaks(old, command):
    """Why a command line that suited the command described by `old` might break with `command`."""
    new = describe_command(command)
    (old_least, old_most), (new_least, new_most) = _counts(old["arguments"]), _counts(new["arguments"])
    if new_least > old_least or new_most < old_most:
        yield f"the arguments were {old['arguments']}, and are {new['arguments']}"
    before, now = old["options"], new["options"]
    yield from (f"{flag} is new and required" for flag in now.keys() - before if now[flag]["required"])
    for flag, was in before.items():
        if (facts := now.get(flag)) is None:
            yield f"{flag} is gone"
        elif (
            any(facts[key] != was[key] for key in ("default", "takes_value", "required"))
            or facts.get("min", -math.inf) > was.get("min", -math.inf)
            or facts.get("max", math.inf) < was.get("max", math.inf)
        ):
            yield f"{flag} was {was}, and is {facts}"


def _counts(arguments):
    """The fewest and the most arguments that a command takes. A command line never spells their names."""
    most = math.inf if any(name.endswith("...") for name in arguments) else len(arguments)
    return sum(name[0] != "[" for name in arguments), most


def _written(value, indent=""):
    """JSON with each value on one line, where that fits."""
    line = json.dumps(value)
    if len(indent + line) <= 100 or not isinstance(value, dict | list):
        return line
    inner, (opening, closing) = indent + "  ", (line[0], line[-1])
    keyed = value.items() if isinstance(value, dict) else ((None, item) for item in value)
    items = (inner + ("" if key is None else f'"{key}": ') + _written(item, inner) for key, item in keyed)
    return opening + "\n" + ",\n".join(items) + "\n" + indent + closing


if __name__ == "__main__":
    exports = {name: describe_export(getattr(sparse_kv, name)) for name in sparse_kv.__all__}
    print(_written({"exports": exports, "commands": {name: describe_command(x) for name, x in commands().items()}}))
