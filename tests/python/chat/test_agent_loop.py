"""An agent's loop renders in order, parses, and reads each token once, and no history ends it."""

import copy
import datetime
import itertools
import random
import re

import pytest

from chat.agent_templates import AGENT_FAMILIES, answer_of
from chat.families import USER, call, ids_of, new_processor, parse, prepare, prompt_text, tokenizer_of, tool
from chat.test_template import say
from sparse_kv.chat import dates
from sparse_kv.chat.request import ChatRequest

TOOLS = [tool()]
FAMILIES = [*AGENT_FAMILIES, "hermes", "dated", "llama"]
WITHOUT_REASONING = ("mistral", "hermes", "dated", "llama")
ONE_CALL = ("channels", "llama")
OPEN_TURNS = {  # how a prompt ends, after a result
    "thinker": "<|im_start|>assistant\n<think>\n",
    "one turn": "<tool_response|>",
    "channels": "<|start|>assistant",
    "glm": "<|assistant|>",
    "glm without gaps": "<|assistant|>",
    "mistral": "[/TOOL_RESULTS]",
    "mistral args": "[/INST]",
    "llama": "assistant<|end_header_id|>\n\n",
}


def words(text):
    return re.findall(r"word\d+", text)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", FAMILIES)
def test_eight_steps_render_in_order_parse_and_are_read_once(family, seed):
    rng, written, read = random.Random(seed), [], []

    def word():
        written.append(f"word{len(written)}")
        return written[-1]

    messages = [say("system", word()), say("user", word())]
    for step in range(9):
        ids = prepare(family, messages, tools=TOOLS).token_ids.tolist()
        prompt = tokenizer_of(family).decode(ids)
        assert words(prompt) == written and ids[: len(read)] == read
        assert not step or prompt.endswith(OPEN_TURNS.get(family, "<|im_start|>assistant\n"))

        thought = "" if family in WITHOUT_REASONING else word()
        text = word() if family != "llama" and (step == 8 or rng.random() < 0.5) else ""
        count = 0 if step == 8 else 1 if family in ONE_CALL else rng.randint(1, 3)
        calls = [("write", {"count": rng.randrange(99), "text": word()}) for _ in range(count)]
        answer = answer_of(family, thought, text, calls)
        reasoning, said, called, ending = parse(family, answer, messages=messages, tools=TOOLS)
        assert (reasoning, said.strip(), called, ending) == (thought, text, calls, "tool_calls" if calls else "stop")

        read = ids + ids_of(family, answer)
        listed = [call(f"call_{rng.randbytes(12).hex()}", *each) for each in called]
        messages.append(say("assistant", said.strip(), reasoning_content=reasoning, tool_calls=listed))
        for each in listed:
            messages.append(say("tool", word(), tool_call_id=each["id"]))
            if rng.random() < 0.5:
                messages.append(say("system", word()))


@pytest.mark.parametrize("family", [*FAMILIES, "strict"])
def test_messages_in_any_order_all_reach_the_prompt(family):
    rng = random.Random(family)
    for _ in range(25):
        new = (f"word{i}" for i in itertools.count())
        roles = rng.choices(["system", "user", "assistant", "calls", "tool"], k=rng.randint(1, 6))
        messages = []
        for role in rng.sample([*roles, "user"], len(roles) + 1):
            if role == "calls":
                calls = [call(str(i), arguments={"text": next(new)}) for i in range(rng.randint(1, 2))]
                messages.append(say("assistant", rng.choice([None, next(new)]), tool_calls=calls))
            else:
                messages.append(say(role, next(new), tool_call_id=str(rng.randrange(3))))
        tools = rng.choice([None, TOOLS]) if family != "strict" else None
        assert sorted(words(prompt_text(family, messages, tools=tools))) == sorted(words(str(messages)))


@pytest.mark.parametrize("family", ["one turn", "channels", "mistral"])
def test_text_beside_a_call_stays_before_it_once_the_turn_is_over_and_if_sent_apart(family):
    calls, result = [call("a", arguments={"text": "word1"})], say("tool", "word2", tool_call_id="a")
    end = [result, say("assistant", "word3"), say("user", "word4")]
    together = prompt_text(family, [*USER, say("assistant", "word0", tool_calls=calls), *end], tools=TOOLS)
    apart = [*USER, say("assistant", "word0"), say("assistant", None, tool_calls=calls), *end]
    assert words(together) == [f"word{i}" for i in range(5)] and prompt_text(family, apart, tools=TOOLS) == together


@pytest.mark.parametrize("family", ["hermes", "channels", "mistral"])
def test_a_result_is_not_taken_for_that_of_an_earlier_call_which_has_none(family):
    turn = say("assistant", None, tool_calls=[call("a"), call("b")])
    text = prompt_text(family, [*USER, turn, say("tool", "word0", tool_call_id="b")], tools=TOOLS)
    assert text.index("gave no result") < text.index("word0")


def test_a_call_with_no_result_does_not_leave_the_model_to_write_one():
    text = prompt_text("one turn", [*USER, say("assistant", None, tool_calls=[call("a")])], tools=TOOLS)
    assert text.endswith("gave no result.]<tool_response|>")


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"text": "cut', r'{"invalid_arguments": "{\"text\": \"cut"}'),
        ("{", '{"invalid_arguments": "{"}'),
        ("[1]", '{"invalid_arguments": "[1]"}'),
        ('{"text": "\\ud83d"}', '{"text": "\ufffd"}'),
        *((empty, "{}") for empty in ("null", None, "", " ")),
    ],
)
def test_any_arguments_can_be_sent_back(arguments, shown):
    turn = say("assistant", "cut at \ud83d", tool_calls=[call("a", arguments=arguments)])
    text = prompt_text("hermes", [*USER, turn, say("tool", "Error", tool_call_id="a")], tools=TOOLS)
    assert f'"arguments": {shown}}}' in text and "cut at \ufffd" in text


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        ({"enum": ["a", None], "default": None}, "mode = null"),
        ({"enum": [1, 2], "default": 1}, "mode = 1"),
        ({"description": ["A list"]}, 'mode // {"description": ["A list"]}'),
    ],
)
def test_a_tool_that_the_template_cannot_write_is_mended_and_the_others_are_not(schema, shown):
    tools = [tool("pick", {"properties": {"mode": schema}}), tool()]
    assert prompt_text("channels", tools=tools).startswith(f"pick {shown}write count text<|start|>")


@pytest.mark.parametrize(
    ("template", "fault"),
    [
        ("{{ messages[-1].content }}", "leaves users' messages out"),
        ("{% for m in messages | reverse %}{{ m.content }}{% endfor %}", "moves one of the user's messages"),
        (
            "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
            "{{ '<|im_start|>' if add_generation_prompt and messages | length == 1 }}",
            "does not open the model's turn",
        ),
    ],
)
def test_a_template_that_loses_the_conversation_is_refused_with_its_fault(template, fault):
    tokenizer = copy.deepcopy(tokenizer_of("strict"))
    tokenizer.chat_template = template
    with pytest.raises(ValueError, match=f"{fault}; --chat-template"):
        new_processor(tokenizer).prepare(ChatRequest([*USER, say("assistant", "Hi"), *USER]))


def test_a_new_conversation_learns_todays_date_after_the_opening_that_it_shares(monkeypatch, tmp_path):
    def prompt(day, question, *later):
        class Clock(datetime.datetime):
            @classmethod
            def now(cls):
                return cls(2031, 3, day)

        monkeypatch.setattr(dates, "datetime", Clock)
        request = ChatRequest([say("system", "A long opening. " * 200), say("user", question), *later])
        processor = new_processor(tokenizer_of("dated"), cache_dir=tmp_path)  # as after a restart
        return tokenizer_of("dated").decode(processor.prepare(request).token_ids)

    first, second = prompt(1, "Why?"), prompt(7, "When?")
    assert second.startswith(first.partition("Why?")[0]) and "Today is 2031-03-07" in second.partition("When?")[2]
    later = say("assistant", "Now."), *USER
    assert prompt(9, "When?", *later).startswith(second) and prompt(9, "Why?", *later).startswith(first)
