"""serve --load: an index's names, its tools, a file that changes, and eviction."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from chat.families import USER, tool
from commands import run_command
from server.rig import model_folder, prose, running, until
from sparse_kv.engine.model import Model

CHAT, SHORT = "/v1/chat/completions", {"max_tokens": 1}
SMALL_CACHE = {"num_kvcache_blocks": 4}


@pytest.fixture
def write_index(monkeypatch, capsys, caplog, tmp_path):
    """A function that indexes a text of some length as proj.skv, and returns that path."""
    caplog.set_level(logging.INFO, "sparse_kv")

    def write(length, family="llama", name="proj"):
        (source := tmp_path / f"{name}.txt").write_text(prose(length, length))
        options = ["-o", tmp_path / f"{name}.skv", "--model", model_folder("hermes", family), "--device", "cpu"]
        assert run_command(monkeypatch, capsys, "index", source, *options)[0] == 0
        return options[1]

    return write


def ask(server, model="proj"):
    """The model that answered a new question, and the tokens that were cached."""
    reply = server.json(CHAT, {"model": model, "messages": [{"role": "user", "content": prose(9)}], **SHORT})
    return reply["model"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def length_of(server, name="proj"):
    return 4096 - server.json(f"/v1/models/{name}")["max_model_len"]


def test_an_index_answers_to_its_other_names_and_takes_an_agents_loop(write_index, caplog):
    with running(indexes={"proj": write_index(200)}) as server:
        length = length_of(server, "Proj:latest")
        for name in ("proj", "proj.skv", "Proj", "proj:latest", "PROJ.skv:latest"):
            model, cached = ask(server, name)
            assert model == "proj" and cached >= length > 200
        assert ask(server, "project") == (model_folder(), 0)
        until(lambda: f"{CHAT}, model {model_folder()}: " in caplog.text)
        assert caplog.text.count(f"{CHAT}, model proj: ") == 5

        messages, create = [{"role": "system", "content": "Be careful."}, *USER], server.openai.chat.completions.create
        options = {"model": "proj", "tools": [tool()], "reasoning_effort": "low"}
        server.says('<tool_call>\n{"name": "write", "arguments": {"text": "a"}}\n</tool_call>')
        first = create(messages=messages, **options)
        (call,) = first.choices[0].message.tool_calls
        assert (call.function.name, first.usage.prompt_tokens_details.cached_tokens) == ("write", length)
        assert server.engine.prompt.index(prose(200, 200)) < server.engine.prompt.index("Be careful.")
        messages += [first.choices[0].message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "Done."}]
        second = create(messages=messages, **options)
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_the_server_follows_the_file_and_outlasts_a_bad_one(write_index, caplog):
    foreign = write_index(70, "lfm2", "foreign").read_bytes()
    with running(indexes={"proj": (path := write_index(100))}) as server:
        first = length_of(server)
        whole = write_index(300).read_bytes()
        with ThreadPoolExecutor(3) as threads:
            assert all(cached >= first + 200 for _, cached in threads.map(ask, [server] * 3))
        assert prose(300, 300) in server.engine.prompt and caplog.text.count("has changed, and now has") == 1

        for count, content in enumerate([whole[: len(whole) // 2], b"", foreign, None], 1):
            path.unlink() if content is None else path.write_bytes(content)
            assert all(ask(server)[1] >= first + 200 for _ in range(2))
            assert caplog.text.count("the earlier index still answers") == count
        write_index(150)
        with mock.patch.object(server.engine, "load_prefix", side_effect=MemoryError("running requests hold it all")):
            assert all(ask(server)[1] >= first + 200 for _ in range(2))
        assert caplog.text.count("running requests hold it all") == 1
        assert ask(server)[1] >= first + 50 == length_of(server) and prose(150, 150) in server.engine.prompt


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_an_evicted_index_is_loaded_again_and_read_again_only_if_its_file_is_gone(family, write_index, caplog):
    with running(family=family, indexes={"proj": (path := write_index(200, family))}) as server:
        for _ in range(2):
            server.service.engine_loop.call(server.engine.reset_prefix_cache)
            assert ask(server) == ("proj", length_of(server))
        os.unlink(path)
        server.service.engine_loop.call(server.engine.reset_prefix_cache)
        assert ask(server) == ("proj", 0) and prose(200, 200) in server.engine.prompt
        assert caplog.text.count("its document is read again") == 1


def test_two_indexes_that_do_not_fit_together_take_turns_without_being_read(write_index, monkeypatch):
    paths = {"a": write_index(600, name="a"), "b": write_index(601, name="b")}
    monkeypatch.setattr("server.rig.Model", lambda *x, **fields: Model(*x, **fields | SMALL_CACHE))
    with running(indexes=paths) as server, ThreadPoolExecutor(4) as threads:
        assert 700 < server.engine.plan.host_tokens < 1200
        with server.held():
            answers = [threads.submit(ask, server, name) for name in "abab"]
            until(lambda: len(server.service.engine_loop._generations) == 4)
        assert all(answer.result()[1] > 600 for answer in answers)
