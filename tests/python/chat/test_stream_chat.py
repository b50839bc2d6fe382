"""LLM.stream_chat, and chats on an index."""

import pytest

import engines
import sparse_kv
from chat.families import USER, ids_of, tool
from commands import run_command
from server.rig import model_folder, prose
from test_docs import examples

ANSWER = '<think>Hm, well.</think>I write.\n<tool_call>\n{"name": "write", "arguments": {"text": "a"}}\n</tool_call>'


@pytest.fixture(scope="module")
def llm():
    with sparse_kv.load(model_folder(), device="cpu", speculative_tokens=0) as llm:
        yield llm


def test_events_come_as_they_are_generated_and_end_with_the_whole_output(llm):
    with engines.forcing(llm, ids := ids_of("hermes", f"{ANSWER}<|im_end|>")):
        events = llm.stream_chat(USER, tools=[tool()])
        first = next(events)
        assert first["type"] == "reasoning" and not llm.is_finished()
        *deltas, called, finish = first, *events
    texts = ["".join(x["text"] for x in deltas if x["type"] == kind) for kind in ("reasoning", "text")]
    assert texts == [finish["reasoning"], finish["text"]] == ["Hm, well.", "I write."] and len(deltas) > 4
    assert called == {"type": "tool_call", "tool_call": finish["tool_calls"][0]}
    assert called["tool_call"]["function"] == {"name": "write", "arguments": {"text": "a"}}
    assert (finish["type"], finish["finish_reason"], finish["token_ids"]) == ("finish", "tool_calls", ids)


def test_the_manuals_example_prints_the_answer(llm, capsys):
    with engines.forcing(llm, ids_of("hermes", "The Nile.<|im_end|>")):
        exec(examples("chat.md")[1], {"llm": llm})
    assert capsys.readouterr().out == "The Nile."


def test_leaving_early_aborts_the_request(llm):
    for _ in llm.stream_chat(USER, engines.greedy(200, ignore_eos=True)):
        assert not llm.is_finished()
        break
    assert llm.is_finished()


def test_bad_arguments_are_refused_at_the_call(llm, tmp_path):
    (tmp_path / "a.txt").write_text("No index.")
    for error, said, messages, index in [
        (ValueError, "needs one", [USER, USER], None),
        (ValueError, "messages is empty", [], None),
        (TypeError, "index is a int", USER, 3),
        (OSError, r"none\.skv", USER, tmp_path / "none.skv"),
        (ValueError, r"a\.txt", USER, tmp_path / "a.txt"),
    ]:
        with pytest.raises(error, match=said):
            llm.stream_chat(messages, index=index)


def test_a_chat_starts_from_an_index_as_the_file_is_now(llm, monkeypatch, capsys, tmp_path):
    path, params = tmp_path / "a.skv", engines.greedy(4)
    for text in (prose(100, 1), prose(200, 2)):
        (tmp_path / "a.txt").write_text(text)
        options = ["--model", model_folder(), "--device", "cpu"]
        assert run_command(monkeypatch, capsys, "index", tmp_path / "a.txt", *options)[0] == 0
        length = len(ids_of("hermes", f"<|im_start|>user\n{text}"))
        (about,) = llm.chat(USER, params, index=path, use_tqdm=False)
        llm.reset_prefix_cache()
        *_, streamed = llm.stream_chat(USER, params, index=str(path))
        assert streamed == about | {"type": "finish", "cached_tokens": length}
        spelled_out = [{"role": "user", "content": f"{text}\n\nHello"}]
        (plain,) = llm.chat(spelled_out, params, chat_template_kwargs={"enable_thinking": False}, use_tqdm=False)
        assert about["cached_tokens"] == length < plain["cached_tokens"] and plain["token_ids"] == about["token_ids"]
