"""Calls as models really write them: each is the call that was meant, or stays text."""

import pytest

from chat.agent_templates import answer_of
from chat.families import ids_of, parse, prepare, tokenizer_of, tool
from chat.test_constraint import NESTED, accepts, babble

TOOLS = [tool(), tool("look-up")]
BOTH = {"text": "a", "count": 7}
NEW_FORMATS = ["glm", "glm without gaps", "mistral", "mistral args", "pythonic"]
TEXT, COUNT = "<parameter=text>\na\n", "<parameter=count>\n7\n"
END = "</parameter>\n"
FUNCTION = f"<function=write>\n{TEXT}{END}{COUNT}{END}</function>"
XML = f"<tool_call>\n{FUNCTION}\n</tool_call>"
GEMMA = '<|tool_call>call:write{text:<|"|>a<|"|>,count:7}<tool_call|>'
GLM_TEXT, GLM_COUNT = "<arg_key>text</arg_key>\n<arg_value>a", "<arg_key>count</arg_key>\n<arg_value>7"


def xml(body):
    return f"<tool_call>\n<function=write>\n{body}</function>\n</tool_call>"


def gemma(body):
    return f"<|tool_call>call:write{{{body}}}<tool_call|>"


def python(body):
    return f"<|tool_call_start|>[{body}]<|tool_call_end|>"


def parsed(family, answer, **fields):
    """The same, whether the answer comes a token at a time or all at once."""
    result = parse(family, answer, tools=TOOLS, **fields)
    assert parse(family, answer, cuts=[], tools=TOOLS, **fields) == result
    return result


@pytest.mark.parametrize(
    ("family", "answer", "arguments"),
    [
        ("xml", FUNCTION, [BOTH]),
        ("xml", f"{FUNCTION}\n</tool_call>", [BOTH]),
        ("xml", f"{FUNCTION}\n{FUNCTION}", [BOTH] * 2),
        ("xml", f"<tool_call>\n{FUNCTION}\n{XML}", [BOTH] * 2),
        ("xml", XML.replace("</function>\n", ""), [BOTH]),
        ("xml", xml(TEXT + COUNT + END), [BOTH]),
        ("xml", xml(TEXT + END + COUNT), [BOTH]),
        ("xml", xml(TEXT + COUNT) + "\n" + XML, [BOTH] * 2),
        ("xml", xml("<parameter=text>a<parameter=count>7</parameter>"), [BOTH]),
        ("xml", xml(f"<parameter=text>\nLike:\n{FUNCTION}\n{END}"), [{"text": f"Like:\n{FUNCTION}"}]),
        ("xml", xml(f"<parameter=text>\nUse <parameter=count> here\n{END}"), [{"text": "Use <parameter=count> here"}]),
        ("gemma", gemma('text=<|"|>a<|"|>, count=7'), [BOTH]),
        ("gemma", gemma("text: 'a', 'count': 7,"), [BOTH]),
        ("gemma", gemma(r'"text": "if a < b: \"<p>\"\n"'), [{"text": 'if a < b: "<p>"\n'}]),
        ("gemma", gemma(r"text:'it\'s \d', more:[True, None]"), [{"text": r"it's \d", "more": [True, None]}]),
        ("hermes", "<tool_call>{'name': 'write', 'arguments': {'text': 'a', 'count': 7,}}</tool_call>", [BOTH]),
        ("glm", f"<tool_call>write\n{GLM_TEXT}\n{GLM_COUNT}\n</tool_call>", [BOTH]),
        ("glm", "<tool_call>write</tool_call>", [{}]),
        ("glm", f"<tool_call>write{GLM_TEXT}\n</tool_call>\n</arg_value></tool_call>", [{"text": "a\n</tool_call>\n"}]),
        ("mistral", '[TOOL_CALLS][{"name":"write","arguments":{"text":"a","count":7},"id":"a1b2c3d4e"}]', [BOTH]),
        ("mistral args", '[TOOL_CALLS]write{"text": "a", "count": 7}', [BOTH]),
        ("pythonic", python('write(text="a", count=7,), write()'), [BOTH, {}]),
        ("pythonic", python("write(text='print('it's')', count=7)"), [{"text": "print('it's')", "count": 7}]),
        ("pythonic", python(r'write(text="f(a=\"b\"), g()\n")'), [{"text": 'f(a="b"), g()\n'}]),
        ("pythonic", python("write(from={'a': [1.5, False]})"), [{"from": {"a": [1.5, False]}}]),
    ],
)
def test_a_slip_gives_the_call_that_was_meant(family, answer, arguments):
    assert parsed(family, answer, thinking=False) == ("", "", [("write", x) for x in arguments], "tool_calls")


@pytest.mark.parametrize(
    ("family", "answer"),
    [
        ("xml", xml(f"{TEXT}<parameter=other>\n7\n{END}")),
        ("xml", xml(TEXT + COUNT + END + COUNT + END)),
        ("xml", f"<tool_call>\n<function=write>\n{TEXT}"),
        ("xml", FUNCTION.replace("write", "unknown")),
        ("xml", f"Like this:\n```\n{FUNCTION}\n```"),
        ("gemma", gemma("text:some words")),
        ("gemma", gemma("text:'a' count:7")),
        ("hermes", '<tool_call>{"name": "write", "text": "a"}</tool_call>'),
        ("llama", '{"name": "Ann", "parameters": {}}'),
        ("glm", f"<tool_call>write\n{GLM_TEXT}\n<arg_key>other</arg_key><arg_value>7</arg_value>\n</tool_call>"),
        ("mistral", '[TOOL_CALLS] [{"name": "write", "arguments": {"text": "a'),
        ("pythonic", python("write('a')")),
        ("pythonic", python("write(text='f('a'), g('b')')")),
        ("pythonic", python("write(text=open('a').read())")),
        ("pythonic", python("write(text='a' other='b')")),
    ],
)
def test_what_could_be_several_calls_or_none_stays_text(family, answer):
    text = tokenizer_of(family).decode(ids_of(family, answer), skip_special_tokens=True)
    assert parsed(family, answer, thinking=False) == ("", text, [], "stop")


@pytest.mark.parametrize(
    ("family", "text"), [("pythonic", "Then f(a), write(count=1),"), ("mistral", 'Or, {"name": "write"}, maybe,')]
)
def test_text_after_a_list_of_calls_holds_no_more_of_them(family, text):
    calls = [("write", BOTH)]
    assert parsed(family, answer_of(family, "", "", calls) + text) == ("", text, calls, "tool_calls")


def test_a_call_may_follow_an_example_of_one_but_a_quoted_call_is_text():
    example = f"Like this:\n```\n{FUNCTION}\n```"
    _, text, calls, _ = parsed("xml", f"{example}\n{XML}", thinking=False)
    assert (text.strip(), calls) == (example, [("write", BOTH)])
    spelled = [token for character in XML for token in ids_of("xml", character)]
    assert parsed("xml", spelled, thinking=False) == ("", XML, [], "stop")


@pytest.mark.parametrize(
    ("family", "opener", "written", "closer"),
    [
        ("xml", "", XML, "</think>"),
        ("xml", "", FUNCTION, "</think>"),
        ("gemma", "<|channel>thought\n", GEMMA, "<channel|>"),
    ],
)
def test_a_call_in_reasoning_counts_only_if_it_ends_reasoning_that_never_closes(family, opener, written, closer):
    shown = tokenizer_of(family).decode(ids_of(family, written), skip_special_tokens=True)
    start, called = f"{opener}Hm.\n{written}", [("write", BOTH)]
    assert parsed(family, start) == ("Hm.", "", called, "tool_calls")
    assert parsed(family, f"{start} No.\n{written}") == (f"Hm.\n{shown} No.", "", called, "tool_calls")
    assert parsed(family, f"{start} No.") == (f"Hm.\n{shown} No.", "", [], "stop")
    assert parsed(family, start + closer) == (f"Hm.\n{shown}", "", [], "stop")
    assert parsed(family, f"{start}{closer}No.") == (f"Hm.\n{shown}", "No.", [], "stop")
    assert parsed(family, start, reason="length") == (f"Hm.\n{shown}", "", [], "length")


@pytest.mark.parametrize("family", NEW_FORMATS)
def test_an_answer_that_is_cut_anywhere_gives_only_whole_calls(family):
    calls = [("write", {"count": 17}), ("look-up", {"text": "b"})]
    ids = ids_of(family, answer_of(family, "", "", calls))
    for count in range(1, len(ids)):
        given = parse(family, ids[:count], "length", cuts=[], tools=TOOLS)[2]
        assert given == calls[: len(given)]


@pytest.mark.parametrize("family", [*NEW_FORMATS, "thinker", "one turn"])
def test_a_models_own_calls_are_allowed_under_a_constraint(family):
    calls, strict = [("write", {"count": 7, "text": "a"})] * 2, [tool(strict=True)]
    forced, free = (answer_of(family, "Hm.", text, calls) for text in ("", "Sure."))
    assert accepts(family, forced, tools=TOOLS, tool_choice="required") and accepts(family, free, tools=strict)
    assert not accepts(family, forced.replace("count", "other"), tools=strict)
    assert not accepts(family, forced, tools=TOOLS, tool_choice="none")
    assert not accepts(family, forced, tools=TOOLS, parallel_tool_calls=False)
    assert accepts(family, answer_of(family, "Hm.", "", calls[:1]), tools=TOOLS, parallel_tool_calls=False)


@pytest.mark.parametrize("family", NEW_FORMATS)
def test_a_forced_call_follows_its_schema(family):
    for seed in range(3):
        _, text, calls, reason = babble(family, seed, tools=[tool("pick", NESTED, strict=True)], tool_choice="required")
        assert (text, reason) == ("", "tool_calls")
        for _, arguments in calls:
            assert arguments.pop("mode") in ("fast", "007") and arguments.pop("size", 1) in (None, *range(1, 10))
            assert all(isinstance(flag, bool) for flag in arguments.pop("flags")) and not arguments


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_can_be_called_and_all_stay_in_the_prompt(mode):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool("look-up")]}}
    fields = {"tools": TOOLS, "tool_choice": choice}
    assert accepts("hermes", answer_of("hermes", "", "", [("look-up", {"text": "a"})] * 2), **fields)
    assert not accepts("hermes", answer_of("hermes", "", "", [("write", {"text": "a"})]), **fields)
    assert accepts("hermes", "No.", **fields) == (mode == "auto")
    assert prepare("hermes", **fields).token_ids.tolist() == prepare("hermes", tools=TOOLS).token_ids.tolist()


def test_a_record_of_zod_is_enforced_and_a_property_may_have_the_keywords_name():
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}}
    schema = {"properties": {"counts": record, "propertyNames": {"type": "string"}}}
    assert accepts("hermes", '{"counts": {"a": 1}}', json_schema=schema)
    assert not accepts("hermes", '{"counts": {"a": "b"}}', json_schema=schema)
    assert not accepts("hermes", '{"propertyNames": 1}', json_schema=schema)
    assert prepare("xml", tools=[tool(parameters=schema, strict=True)]).constraint


@pytest.mark.parametrize("count", [400, 1000])
def test_many_optional_properties_are_enforced_to_the_end(count):
    schema = {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(count)}}
    assert accepts("hermes", f'{{"p0": 1, "p1": 1, "p2": 1, "p{count - 1}": 1}}', json_schema=schema)
    assert not accepts("hermes", '{"p0": 1, "p399": "a"}', json_schema=schema)


def test_more_optional_properties_are_refused_before_the_answer():
    with pytest.raises(ValueError, match="at most 1,024 optional properties"):
        prepare("hermes", json_schema={"properties": {f"p{i}": {} for i in range(1025)}})


def test_a_tool_with_thousands_of_arguments_can_be_forced():
    names = [f"p{i:04}" for i in range(2900)]
    tools = [tool(parameters={"required": names}, strict=True)]
    answer = answer_of("one turn", "", "", [("write", {names[0]: 1})])
    assert not accepts("one turn", answer, tools=tools, tool_choice="required")
