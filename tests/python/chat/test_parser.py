"""Answers in every format become the same events."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chat.families import call, ids_of, output, parse, prepare, prompt_text, tokenizer_of, tool
from sparse_kv.chat.events import Finish, TextDelta

TOOLS = [tool(), tool("look-up")]
FIRST, SECOND = ("write", {"count": 7, "text": "007"}), ("look-up", {"text": "\t\tpass\n"})
HERMES = (
    '<think>\nWhy?\n</think>\n\nSure.\n<tool_call>\n{"name": "write", "arguments": {"count": 7, "text": "007"}}\n'
    '</tool_call>\n<tool_call>\n{"name": "look-up", "arguments": {"text": "\\t\\tpass\\n"}}\n</tool_call>'
)
BOTH = "Why?", "Sure.", [FIRST, SECOND], "tool_calls"
ANSWERS = [
    ("hermes", HERMES, BOTH),
    ("spelled", HERMES[23:], ("", *BOTH[1:])),
    (
        "xml",
        "Why?\n</think>\n\nSure.\n\n<tool_call>\n<function=write>\n<parameter=count>\n7\n</parameter>\n"
        "<parameter=text>\n007\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=look-up>\n<parameter=text>\n\t\tpass\n\n</parameter>\n</function>\n</tool_call>",
        BOTH,
    ),
    (
        "gemma",
        '<|channel>thought\nWhy?\n<channel|>Sure.<|tool_call>call:write{count:7,text:<|"|>007<|"|>}<tool_call|>'
        '<|tool_call>call:look-up{text:<|"|>\t\tpass\n<|"|>}<tool_call|>',
        BOTH,
    ),
    ("llama", '{"name": "write", "parameters": {"count": 7, "text": "007"}}', ("", "", [FIRST], "tool_calls")),
    (
        "llama",
        '<|python_tag|>{"type": "function", "name": "write", "parameters": {"count": 7, "text": "007"}}',
        ("", "", [FIRST], "tool_calls"),
    ),
    (
        "harmony",
        "<|channel|>analysis<|message|>Why?<|end|><|start|>assistant<|channel|>commentary<|message|>Sure.<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.write <|constrain|>json<|message|>"
        '{"count":7,"text":"007"}',
        ("Why?", "Sure.", [FIRST], "tool_calls"),
    ),
    (
        "harmony",
        ' to=functions.write<|channel|>commentary json<|message|>{"count": 7, "text": "007"}',
        ("", "", [FIRST], "tool_calls"),
    ),
    (
        "harmony",
        "<|channel|>analysis<|message|>Why?<|end|><|start|>assistant<|channel|>final<|message|>Set it to=3.",
        ("Why?", "Set it to=3.", [], "stop"),
    ),
    ("hermes", "  Use <think> tags,\n<|pad|>你好 \n", ("", "  Use <think> tags,\n你好 \n", [], "stop")),
    ("gemma", 'a<|"|>b<channel|>c<|turn>', ("", "abc", [], "stop")),
    ("llama", '{"name": "Ann", "age": 3}', ("", '{"name": "Ann", "age": 3}', [], "stop")),
    ("llama", 'Like {"name": "f", "parameters": {}}', ("", 'Like {"name": "f", "parameters": {}}', [], "stop")),
]
each_answer = pytest.mark.parametrize(("family", "answer", "expected"), ANSWERS, ids=[x[0] for x in ANSWERS])


@each_answer
@given(cuts=st.lists(st.integers(0, 260)))
def test_an_answer_parses_alike_however_it_is_cut(family, answer, expected, cuts):
    assert parse(family, answer, cuts=cuts, tools=TOOLS) == expected


@each_answer
def test_an_answer_parses_by_tokens_and_by_characters(family, answer, expected):
    assert parse(family, answer, tools=TOOLS) == expected
    assert parse(family, answer, cuts=range(len(answer)), tools=TOOLS) == expected


@each_answer
def test_max_tokens_anywhere_gives_length_and_only_whole_calls(family, answer, expected):
    ids = ids_of(family, answer)
    for count in range(1, len(ids) + 1):
        reasoning, text, calls, reason = parse(family, ids[:count], "length", tools=TOOLS)
        written = tokenizer_of(family).decode(ids[:count])
        assert reason == "length"
        assert calls == expected[2][: written.count("</tool_call>") + written.count("<tool_call|>")]
        assert expected[0].startswith(reasoning.rstrip()) and expected[1].startswith(text.rstrip())


JSON_VALUES = st.recursive(
    st.booleans() | st.integers() | st.text() | st.sampled_from(["</tool_call>", "<tool_call>", "a:b,{c}", "true"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b-c", "d e"]), inner),
    max_leaves=6,
)


@pytest.mark.parametrize("family", ["hermes", "xml", "llama", "gemma", "harmony"])
@given(value=JSON_VALUES)
def test_a_call_as_the_template_writes_it_is_read_back(family, value):
    kind = {str: "string", list: "array", dict: "object", bool: "boolean", int: "integer"}[type(value)]
    tools = [tool(parameters={"properties": {"x": {"$ref": "#/$defs/x"}}, "$defs": {"x": {"type": kind}}})]
    turn = {"role": "assistant", "tool_calls": [call("1", arguments=json.dumps({"x": value}))]}
    text = prompt_text(family, [turn], tools=tools)
    written = text.partition("model" if family == "gemma" else "assistant")[2].removeprefix("<|end_header_id|>")
    answer = written.rpartition(tokenizer_of(family).eos_token)[0]
    assert parse(family, answer, tools=tools, thinking=False)[2:] == ([("write", {"x": value})], "tool_calls")


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": "string"}, "null", "null"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "a</parameter>b", "a</parameter>b"),
        ({"$ref": "#/properties/x"}, "[1]", [1]),
    ],
)
def test_xml_arguments_are_typed_by_the_schema(schema, written, value):
    answer = f"<tool_call>\n<function=write>\n<parameter=x>\n{written}\n</parameter>\n</function>\n</tool_call>"
    tools = [tool(parameters={"properties": {"x": schema}})]
    assert parse("xml", answer, tools=tools, thinking=False)[2] == [("write", {"x": value})]


@pytest.mark.parametrize(
    "body",
    ['{"name": "write", "arguments": {', "[1]", '{"name": "f", "arguments": {"x": NaN}}', "[" * 5000],
    ids=["open", "list", "nan", "deep"],
)
def test_a_malformed_call_is_given_back_as_text(body):
    answer = f"<tool_call>{body}</tool_call>"
    assert parse("hermes", answer, cuts=[], tools=TOOLS) == ("", answer, [], "stop")


def test_a_marker_that_the_model_spells_out_is_text():
    text = '<|pad|> <tool_call>{"name": "write", "arguments": {}}</tool_call>'
    ids = [token for character in text for token in ids_of("hermes", character)]
    assert parse("hermes", ids, tools=TOOLS) == ("", text, [], "stop")


def test_a_stop_string_inside_a_call_leaves_no_call():
    text = '{"name": "write", "parameters": {}}'
    assert prepare("llama", tools=TOOLS).parser.feed(output([], text, "stop", ";")) == [Finish("stop")]


def test_text_is_not_held_back():
    assert prepare("hermes", tools=TOOLS).parser.feed(output(ids_of("hermes", "Hi"), "Hi")) == [TextDelta("Hi")]


def test_only_the_first_call_counts_without_parallel_calls():
    assert parse("hermes", HERMES, tools=TOOLS, parallel_tool_calls=False)[2] == [FIRST]
