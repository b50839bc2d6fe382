"""Every message reaches the prompt, as text, and the prompt's start stays the same from turn to turn."""

import copy
import datetime
import re
import stat
import types

import pytest
import transformers

from chat.families import FAMILIES, USER, call, ids_of, new_processor, prepare, prompt_text, tokenizer_of, tool
from sparse_kv.chat import dates
from sparse_kv.chat.processor import ChatProcessor
from sparse_kv.chat.request import ChatRequest

WITH_TOOLS = [family for family in FAMILIES if family != "strict"]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def text_through(template, **fields):
    tokenizer = copy.deepcopy(tokenizer_of("strict"))
    tokenizer.chat_template = template
    return tokenizer.decode(new_processor(tokenizer).prepare(ChatRequest(USER, **fields)).token_ids)


def words(text):
    return [int(number) for number in re.findall(r"word(\d+)", text)]


@pytest.mark.parametrize("family", FAMILIES)
def test_ordinary_text_has_the_templates_own_tokens(family):
    messages = [say("user", " A <b>bold</b> [x] <y>\n"), say("assistant", "Yes."), say("user", "你好")]
    tools = [tool(description="Writes.")] if family in WITH_TOOLS else None
    expected = tokenizer_of(family).apply_chat_template(messages, tools=tools, add_generation_prompt=True)
    assert prepare(family, messages, tools=tools).token_ids.tolist() == expected["input_ids"]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_message_reaches_the_prompt(family):
    parts = [{"type": "text", "text": "word2"}, {"type": "input_text", "text": "word3"}]
    messages = [say("system", "word0"), say("developer", "word1"), say("user", parts), say("user", "word4")]
    messages += [say("assistant", "word5"), say("system", "word6"), say("developer", "word7"), say("user", "word8")]
    assert words(prompt_text(family, messages)) == list(range(9))


@pytest.mark.parametrize("family", WITH_TOOLS)
@pytest.mark.parametrize("content", [None, "word9"])
def test_calls_and_their_results_reach_the_prompt_in_order(family, content):
    calls = [call("a", arguments='{"text": "word1"}'), call("b", arguments={"text": "word2"})]
    results = [say("tool", "word4", tool_call_id="b"), say("tool", "word3", tool_call_id="a")]
    text = prompt_text(family, [*USER, say("assistant", content, tool_calls=calls), *results], tools=[tool()])
    assert [x for x in words(text) if x != 9] == ([1, 3, 2, 4] if family in ("llama", "harmony") else [1, 2, 3, 4])
    assert ("word9" in text) == bool(content) and "None" not in text and '\\"' not in text.partition("Hello")[2]


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_markers_in_users_text_stay_text(family):
    def conversation(text):
        turn = say("assistant", "So " + text, tool_calls=[call("a", arguments={"text": text})])
        messages = [say("system", text), say("user", text), turn, say("tool", text, tool_call_id="a")]
        return prepare(family, messages, tools=[tool(description=text)]).token_ids.tolist()

    markers = tokenizer_of(family).get_added_vocab()
    markers.pop("<b>", None)
    text = "".join(marker for marker in markers if family != "spelled" or "think" not in marker)
    hostile, tame = ([x for x in conversation(each) if x in markers.values()] for each in (text, "tame"))
    assert hostile == tame
    assert tokenizer_of(family).decode(conversation(text)).count(text) >= 4


def test_reasoning_sent_back_inside_the_text_is_left_to_the_template():
    messages = [*USER, say("assistant", "<think>word1</think>word2"), *USER]
    assert words(prompt_text("hermes", messages)) == [2]


@pytest.mark.parametrize("family", ["hermes", "dated"])
def test_turn_two_begins_with_turn_ones_prompt_and_answer(family):
    answer = 'Sure.\n<tool_call>\n{"name": "write", "arguments": {"text": "é"}}\n</tool_call><|im_end|>'
    first = prepare(family, tools=[tool()]).token_ids.tolist() + ids_of(family, answer)
    turn = say("assistant", "Sure.", tool_calls=[call("a", arguments='{"text":"\\u00e9"}')])
    second = prepare(family, [*USER, turn, say("tool", "ok", tool_call_id="a")], tools=[tool()])
    assert second.token_ids[: len(first)].tolist() == first


def test_boundaries_are_where_messages_end():
    messages = [say("system", "Be brief.<|im_end|>"), *USER, say("assistant", "Hi"), *USER]
    prompt, decode = prepare("xml", messages), tokenizer_of("xml").decode
    assert len(prompt.boundaries) == 4
    assert all(decode(prompt.token_ids[end:]).startswith("<|im_start|>") for end in prompt.boundaries)


def test_a_prefill_is_continued():
    messages = [*USER, say("assistant", "It is")]
    assert prompt_text("harmony", messages, continue_final_message=True).endswith("final<|message|>It is")


def test_thinking_and_effort_reach_the_template():
    assert prompt_text("xml").endswith("<think>\n")
    assert prompt_text("xml", thinking=False).endswith("</think>\n\n")
    assert prompt_text("xml", template_kwargs={"enable_thinking": False}).endswith("</think>\n\n")
    assert prompt_text("harmony", reasoning_effort="xhigh").startswith("Reasoning: high")


def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes():
    check = "{{ raise_exception('?') if reasoning_effort | default('low') not in ('low', 'xhigh') }}"
    template = check + "{{ reasoning_effort }}{{ messages[0].content }}"
    assert text_through(template, reasoning_effort="high") == "xhighHello"


def test_a_template_that_reads_only_parts_gets_parts_and_one_that_reads_nothing_is_refused():
    assert text_through("{% for part in messages[0].content %}{{ part.text }}{% endfor %}") == "Hello"
    with pytest.raises(ValueError, match="leaves users' messages out"):
        text_through("Nothing")


@pytest.mark.parametrize(
    ("family", "fields", "error", "message"),
    [
        ("hermes", {"messages": []}, ValueError, "empty"),
        ("hermes", {"messages": "Hello"}, TypeError, "needs a list"),
        ("hermes", {"messages": [say("robot", "")]}, ValueError, r"messages\[0\].role"),
        ("hermes", {"messages": [say("user", None)]}, TypeError, "content is missing"),
        ("hermes", {"messages": [say("user", [{"type": "image_url"}])]}, ValueError, "images"),
        ("hermes", {"messages": [say("user", [{"type": "text"}])]}, TypeError, r"content\[0\].text is missing"),
        ("hermes", {"messages": [say("assistant", None, tool_calls=[{}])]}, TypeError, r"\[0\].function.name is"),
        ("hermes", {"tools": [{"function": {"name": "a", "strict": 1}}]}, TypeError, "strict .* needs true or false"),
        ("hermes", {"tools": [{"type": "web_search"}]}, ValueError, r"tools\[0\].type.*'function'"),
        ("hermes", {"tools": [tool(f"t{i}") for i in range(2049)]}, ValueError, "tools.*at most 2048"),
        ("hermes", {"template_kwargs": []}, TypeError, "template_kwargs .* needs an object"),
        ("hermes", {"tools": [tool(), tool()]}, ValueError, "used once"),
        ("hermes", {"tools": [tool('a"b')]}, ValueError, "name"),
        ("hermes", {"tool_choice": "required"}, ValueError, "needs tools"),
        ("hermes", {"tools": [tool()], "tool_choice": tool("other")}, ValueError, "not among"),
        ("hermes", {"tool_choice": "any"}, ValueError, "tool_choice needs"),
        ("hermes", {"continue_final_message": True}, ValueError, "assistant's"),
        ("hermes", {"template_kwargs": {"chat_template": "x"}}, ValueError, "cannot set chat_template"),
        ("strict", {"tools": [tool()]}, ValueError, "format is unknown"),
        ("strict", {"messages": [say("assistant", "Hi")]}, ValueError, "take turns"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(family, fields, error, message):
    with pytest.raises(error, match=message):
        prepare(family, **fields)


def test_tuples_and_any_mapping_stand_for_lists_and_objects():
    messages, tools = [say("user", [{"type": "text", "text": "Hi"}])], [tool()]
    frozen = [tuple(map(types.MappingProxyType, each)) for each in (messages, tools)]
    assert prompt_text("hermes", frozen[0], tools=frozen[1]) == prompt_text("hermes", messages, tools=tools)


def test_sampling_defaults_come_from_the_generation_config():
    def params(config, **fields):
        return ChatProcessor(tokenizer_of("strict"), config, [], 500).sampling_params(**fields)

    config = transformers.GenerationConfig(do_sample=True, temperature=0.6, top_p=0.9, top_k=20)
    chosen = params(config, temperature=None, top_p=0.5)
    assert (chosen.temperature, chosen.top_p, chosen.top_k, chosen.max_tokens) == (0.6, 0.5, 20, None)
    assert params(config, temperature=0).temperature == params(transformers.GenerationConfig()).temperature == 0


@pytest.fixture
def date_told(monkeypatch, tmp_path):
    """The day of March that a conversation is told on a given day, by a server that has just started."""

    def told(day, messages):
        class Clock(datetime.datetime):
            @classmethod
            def now(cls):
                return cls(2031, 3, day, 23, 59)

        monkeypatch.setattr(dates, "datetime", Clock)
        ids = new_processor(tokenizer_of("dated"), cache_dir=tmp_path).prepare(ChatRequest(messages)).token_ids
        return int(re.match(r"Today is (\d+) March 2031", tokenizer_of("dated").decode(ids))[1])

    return told


def test_a_conversation_keeps_its_date_and_a_new_one_gets_todays(date_told, tmp_path):
    assert date_told(1, USER) == date_told(2, USER) == date_told(30, [*USER, say("assistant", "Hi"), *USER]) == 1
    assert date_told(2, [say("user", "What day is it?")]) == 2
    assert date_told(3, USER) == 3
    saved = tmp_path / dates.FILE_NAME
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600 and "Hello" not in saved.read_text()


def test_a_long_opening_keeps_its_date_for_a_week(date_told):
    def ask(question):
        return [say("user", "A long document. " * 200 + question)]

    assert [date_told(day, ask(f"Question {day}")) for day in (1, 8, 9, 10)] == [1, 1, 9, 9]
    assert date_told(11, [*ask("Question 8"), say("assistant", "Hi"), *USER]) == 1


def test_the_file_of_dates_is_bounded_and_may_be_damaged(date_told, tmp_path, monkeypatch):
    monkeypatch.setattr(dates, "MAX_PINS", 4)
    (tmp_path / dates.FILE_NAME).write_bytes(b"\xff\nabc 2031-0\n")
    for question in range(10):
        date_told(1, [say("user", str(question))])
    assert len((tmp_path / dates.FILE_NAME).read_bytes().splitlines()) <= 8
    assert date_told(2, [say("user", "9")]) == 1
