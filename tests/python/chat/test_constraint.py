"""Schemas and tool choices hold, whatever the model would like to write."""

import functools
import json

import numpy as np
import pytest

from chat.families import SCHEMA, USER, ids_of, parse, prepare, processor_of, tokenizer_of, tool
from chat.test_parser import ANSWERS, HERMES, TOOLS

CALLING = ["hermes", "spelled", "xml", "llama", "gemma", "harmony"]
NESTED = {
    "properties": {
        "mode": {"enum": ["fast", "007"]},
        "size": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"type": "null"}]},
        "flags": {"type": "array", "items": {"type": "boolean"}},
    },
    "required": ["mode", "flags"],
    "additionalProperties": False,
}


def accepts(family, answer, **fields):
    constraint = prepare(family, **fields).constraint
    for token in [*ids_of(family, answer), tokenizer_of(family).eos_token_id]:
        if not constraint.allowed()[token]:
            return False
        constraint.advance(token)
    return True


def babble(family, seed, **fields):
    """Parses the answer of a model that picks allowed tokens at random, with a liking for those that end things."""
    tokenizer, constraint, ids = tokenizer_of(family), prepare(family, **fields).constraint, []
    rng, weights = np.random.default_rng(seed), np.ones(len(tokenizer) + 7)
    weights[[*tokenizer.get_added_vocab().values(), *ids_of(family, '"'), *ids_of(family, "}")]] = 60
    while ids[-1:] != [tokenizer.eos_token_id]:
        odds = weights * constraint.allowed()
        ids.append(int(rng.choice(len(odds), p=odds / odds.sum())))
        constraint.advance(ids[-1])
    return parse(family, ids[:-1], **fields)


@pytest.mark.parametrize("family", CALLING)
@pytest.mark.parametrize("choice", ["required", tool("second")], ids=["required", "named"])
@pytest.mark.parametrize("parallel", [False, True])
def test_a_forced_call_is_made_and_follows_its_schema(family, choice, parallel):
    tools = [tool("first", NESTED), tool("second", NESTED, strict=True)]
    fields = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
    for seed in range(5):
        _, text, calls, reason = babble(family, seed, thinking=family != "spelled", **fields)
        assert (text, reason) == ("", "tool_calls")
        for name, arguments in calls:
            assert name == "second" or (name, choice) == ("first", "required")
            assert arguments.pop("mode") in ("fast", "007") and arguments.pop("size", 1) in (None, *range(1, 10))
            assert all(isinstance(flag, bool) for flag in arguments.pop("flags")) and not arguments


@pytest.mark.parametrize("family", ["hermes", "xml", "llama", "gemma", "harmony", "strict"])
def test_an_answer_follows_its_schema(family):
    for seed in range(5):
        _, text, _, reason = babble(family, seed, json_schema=SCHEMA)
        answer = json.loads(text)
        assert isinstance(answer.pop("text"), str) and isinstance(answer.pop("count", 0), int) and not answer
        assert reason == "stop"


@pytest.mark.parametrize(
    ("family", "reasoning"),
    [("xml", "Not {JSON\n</think>\n\n"), ("hermes", "<think>\nNot {JSON\n</think>\n\n"), ("hermes", "")],
)
def test_reasoning_is_free_and_then_json_is_not(family, reasoning):
    assert accepts(family, reasoning + '{"text": "a"}', json_schema=SCHEMA)
    assert accepts(family, reasoning + '{\n  "any":[1]\n}', json_schema={"type": "object"})
    for wrong in ("", "Sure!", '{"text": 1}', '{"text": "a"', "{" + " " * 40 + '"text": "a"}'):
        assert not accepts(family, reasoning + wrong, json_schema=SCHEMA)


@pytest.mark.parametrize(("family", "answer"), [x[:2] for x in ANSWERS[:5] if x[0] != "spelled"])
def test_calls_are_allowed_as_the_choice_says(family, answer):
    strict = [tool(strict=True), tool("look-up")]
    assert accepts(family, answer, tools=strict)
    assert not accepts(family, answer.replace("count", "other"), tools=strict)
    assert not accepts(family, answer, tools=TOOLS, tool_choice="none")
    assert accepts(family, answer, tools=TOOLS, parallel_tool_calls=False) == (family == "llama")


@pytest.mark.parametrize("family", CALLING)
def test_text_is_allowed_unless_a_call_is_forced(family):
    answer = ("<|channel|>final<|message|>" if family == "harmony" else "") + "No {need}."
    for choice in ("none", "auto", "required"):
        fields = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "thinking": False}
        assert accepts(family, answer, **fields) == (choice != "required")


def test_a_named_tool_is_called_once():
    once = HERMES[HERMES.index("<tool_call>") : HERMES.rindex("\n<tool_call>")]
    assert accepts("hermes", once, tools=TOOLS, tool_choice=tool())
    assert not accepts("hermes", f"{once}\n{once}", tools=TOOLS, tool_choice=tool())
    assert accepts("hermes", f"{once}\n{once}", tools=TOOLS, tool_choice="required")
    assert accepts("hermes", once, tools=TOOLS, json_schema=SCHEMA)


def test_an_ordinary_request_has_no_constraint():
    assert prepare("hermes", tools=TOOLS).constraint is None


@pytest.mark.parametrize(
    ("family", "value"), [("hermes", {"not": {"type": "array"}}), ("xml", {"type": "string", "pattern": "^a+$"})]
)
def test_only_a_strict_tool_is_refused_for_a_schema_that_cannot_be_enforced(family, value):
    schema = {"properties": {"x": value}}
    assert prepare(family, tools=[tool(parameters=schema)], tool_choice="required").constraint
    with pytest.raises(ValueError, match="strict tool 'write'"):
        prepare(family, tools=[tool(parameters=schema, strict=True)])


@pytest.mark.parametrize("family", ["hermes", "xml", "gemma"])
@pytest.mark.parametrize("parameters", [{}, {"properties": {}, "additionalProperties": False}, {"required": ["x"]}])
def test_a_tool_with_no_parameters_or_any_can_be_forced(family, parameters):
    answers = {"hermes": '{"name": "write", "arguments": {}}\n', "xml": "<function=write>\n</function>\n"}
    answer = (
        f"<tool_call>\n{answers[family]}</tool_call>" if family in answers else "<|tool_call>call:write{}<tool_call|>"
    )
    fields = {"tools": [tool(parameters=parameters, strict=True)], "tool_choice": "required", "thinking": False}
    assert accepts(family, answer, **fields) == ("required" not in parameters)


def chain(count, link):
    links = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {"type": "null"}}}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "thing"},
        {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"type": "string", "pattern": "("},
        {"$ref": "#/nowhere"},
        {"$ref": "#"},
        {"const": float("nan")},
        {"properties": {str(i): {} for i in range(15_000)}},
        {"patternProperties": {f"^a{i}$": {} for i in range(1000)}},
        {"enum": list(range(100_000))},
        {"allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(30)]},
        chain(100, lambda link: functools.reduce(lambda inner, _: {"items": inner}, range(55), link)),
    ],
    ids=lambda schema: str(schema)[:30],
)
def test_a_bad_or_costly_schema_is_refused_before_the_request_runs(schema):
    with pytest.raises(ValueError):
        prepare("xml", json_schema=schema)


def test_a_prefill_cannot_be_combined_with_a_schema():
    with pytest.raises(ValueError, match="cannot be continued"):
        prepare("hermes", [*USER, {"role": "assistant", "content": "{"}], continue_final_message=True, json_schema={})


def test_token_bytes_join_into_the_text():
    text = "😀 fox<|im_end|>"
    assert b"".join(map(processor_of("hermes").token_bytes, ids_of("hermes", text))) == text.encode()
