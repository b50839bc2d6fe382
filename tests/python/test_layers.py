"""The package's modules form no cycle, and its folders use only those that docs/architecture.md lists above them."""

import ast
import graphlib
import re
from pathlib import Path

import sparse_kv

PACKAGE = Path(sparse_kv.__file__).parent
PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
NAMES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imports(node):
    """Yields the package's modules that some code imports when it runs, inside functions too."""
    if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("sparse_kv."):
        parent = node.module.removeprefix("sparse_kv.")
        yield from NAMES.keys() & {parent, *(f"{parent}.{each.name}" for each in node.names)}
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


GRAPH = {name: set(imports(ast.parse(path.read_text()))) for name, path in NAMES.items()}


def test_no_modules_import_each_other():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(NAMES) > 100


def test_a_folder_uses_only_those_above_it():
    rows = re.findall(r"^\| (`.*?) \|", PAGE.partition("## Layout")[2].partition("## ")[0], re.M)[1:]
    level = {name: i for i, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    pairs = {(name.split(".")[0], used.split(".")[0]) for name, own in GRAPH.items() for used in own if name[0] != "_"}
    assert len(pairs) > 40 and not {(user, used) for user, used in pairs if level[used] > level[user]}
