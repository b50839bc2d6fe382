"""The manual's examples run."""

import re
from pathlib import Path

import pytest

EXAMPLES = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/api.md").read_text(), re.DOTALL)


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
