"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import torch
import typer

import reference
from sparse_kv.cli.main import app

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


EXAMPLES = examples("api.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for target in re.findall(r"\]\((?!http)(.+?)\)", page.read_text()):
        path, _, anchor = target.partition("#")
        file = page.parent / (path or page.name)
        assert file.exists() and (not anchor or anchor in anchors(file)), target


def test_the_manuals_commands_parse():
    lines = [x for page in PAGES for x in re.findall(r"^(?:\.venv/bin/)?sparse-kv (.*)", page.read_text(), re.M)]
    group = typer.main.get_command(app)
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        assert group.commands[name].make_context(name, arguments).params
    assert len(lines) > 5


@pytest.mark.hub
@pytest.mark.parametrize("example", examples("start.md"), ids=["load", "prepare"])
def test_the_first_examples_answer(example, capsys):
    exec(example, {})
    assert "Paris" in capsys.readouterr().out


@pytest.mark.hub
def test_the_cache_example_generates_and_rewinds():
    exec(EXAMPLES[0], names := {})
    assert (names["ids"].shape[1], names["cache"].get_seq_length()) == (9, 5)


def test_the_operator_example_attends():
    exec(EXAMPLES[1], names := {})
    assert (names["prompt"].shape, names["token"].shape) == ((1, 4, 1000, 64), (1, 4, 1, 64))


def test_the_block_example_stores_one_token():
    exec(EXAMPLES[2], names := {})
    assert names["lengths"].item() == 1
    assert (names["out"][:, :, ::4] - names["v"]).abs().max() < 0.02


@pytest.mark.hub
def test_the_saving_examples_continue_and_open_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples("format.md")), names := {})
    assert torch.equal(names["loaded"].token_ids, names["prompt"]) and names["loaded"].get_seq_length() == 9
    assert (names["storage"]["layers"], names["blocks"].shape) == (30, (1, 3 * 128 * 2 * 68))


def test_the_migration_examples_attend_what_they_say():
    exec("\n".join(examples("migrating.md")), names := {})
    q, k, v = (names[name][0] for name in "qkv")
    assert [len(head) for head in names["attention"]._cache.store.native.selected()] == [128 + 512 + 209] * 2
    visible = (torch.arange(2001) // 128 % 2 == 0) | (torch.arange(2001) >= 1920)
    reference.close(names["half"][0, :, 0], reference.attention(q[2000:], k, v, visible[None])[0][0], 1e-3)
