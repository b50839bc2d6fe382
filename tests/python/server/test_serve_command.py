"""`sparse-kv serve` as a process, with the official SDKs as its clients."""

import json
import os
import signal
import stat

import pydantic
import pytest

from commands import run_command
from server.rig import PATIENCE, command, model_folder, prose
from server.shapes import CHAT, MESSAGES, RESPONSES, body, events
from sparse_kv.server.server import listen

GRANITE = "ibm-granite/granite-4.0-350m"


def test_a_port_in_use_and_an_empty_key_are_reported_before_the_model_loads(monkeypatch, capsys):
    with listen("127.0.0.1", 0) as taken:
        arguments = ["serve", "--model", "missing", "--port", taken.getsockname()[1]]
        status, _, error = run_command(monkeypatch, capsys, *arguments)
        assert status == 1 and "already in use" in error and "--port" in error
        status, _, error = run_command(monkeypatch, capsys, *arguments, "--api-key", "")
        assert status == 1 and "--api-key is empty" in error


def test_sigterm_saves_a_prompt_in_private_files_and_a_restart_does_not_read_it(tmp_path):
    arguments, text = ["--model", model_folder(), "--cache-dir", tmp_path / "cache"], prose(3000)
    with command(*arguments, key="sesame", env=os.environ | {"SPARSE_KV_API_KEY": "sesame"}) as server:
        assert "tokens fit" in server.log() and server.fetch("/v1/models")[0] == 401
        first = server.openai.chat.completions.create(**body(CHAT, text, 8))
        endless = body(CHAT, limit=None, stream=True, ignore_eos=True)
        cut_off = server.send(CHAT, endless, {"X-Api-Key": "sesame"}).getresponse()
        server.process.send_signal(signal.SIGTERM)
        assert "shutting down" in list(events(CHAT, cut_off))[-1]["error"]["message"]
        assert server.process.wait(PATIENCE) == 0
        assert not any(word in server.log() for word in ("Traceback", "sesame", text[:20]))
    files = [tmp_path / "cache", *(tmp_path / "cache").rglob("*")]
    assert len(files) > 1 and not any(stat.S_IMODE(file.stat().st_mode) & 0o077 for file in files)
    with command(*arguments) as server:
        second = server.anthropic.messages.create(**body(MESSAGES, text, 8))
    assert second.usage.input_tokens == 1 and second.content[0].text == first.choices[0].message.content


@pytest.mark.hub
def test_granite_chats_calls_a_tool_fits_a_schema_and_reads_a_prompt_once(tmp_path):
    class Capital(pydantic.BaseModel):
        city: str
        country: str

    arguments = ["--model", GRANITE, "--cache-dir", tmp_path]
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    weather = {"name": "get_weather", "description": "Gets the current weather in a city."}
    lines = [f"Locker {number} holds {number * 7 % 31} boxes." for number in range(130)]
    document = "\n".join([*lines[:60], "The password is walrus.", *lines[60:], "What is the password?"])
    with command(*arguments) as server:
        chat = server.openai.chat.completions
        assert "Paris" in chat.create(**body(CHAT, "What is the capital of France?", 12)).choices[0].message.content
        capital = chat.parse(**body(CHAT, "Name the capital of Japan, as JSON.", 40), response_format=Capital)
        assert capital.choices[0].message.parsed.city == "Tokyo"

        turns, tools = (
            [{"role": "user", "content": "What is the weather in Oslo?"}],
            [weather | {"input_schema": schema}],
        )
        with server.anthropic.messages.stream(**body(MESSAGES, turns, 60, tools=tools)) as stream:
            (call,) = stream.get_final_message().content
        assert (call.name, call.input) == ("get_weather", {"city": "Oslo"})
        turns += [
            {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": json.dumps(call.input)},
            {"type": "function_call_output", "call_id": call.id, "output": "Snow, 17 degrees below zero"},
        ]
        tools = [weather | {"type": "function", "parameters": schema}]
        response = server.openai.responses.create(**body(RESPONSES, turns, 30, tools=tools))
        assert "17" in response.output_text
        assert response.usage.input_tokens_details.cached_tokens > 0.8 * response.usage.input_tokens

        first = chat.create(**body(CHAT, document, 12))
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
    with command(*arguments) as server:
        second = server.openai.chat.completions.create(**body(CHAT, document, 12))
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - 1 > 1024
    assert "walrus" in first.choices[0].message.content and "walrus" in second.choices[0].message.content


def test_a_loaded_index_is_a_model_of_its_own(monkeypatch, capsys, tmp_path):
    text, saved, question = prose(1500, 0), tmp_path / "project.skv", [{"role": "user", "content": "Why?"}]
    (tmp_path / "a.txt").write_text(text)
    options = ["--model", model_folder(), "--kv-type", "FP32", "--device", "cpu"]
    assert run_command(monkeypatch, capsys, "index", tmp_path / "a.txt", "-o", saved, *options)[0] == 0
    (tmp_path / "a.txt").write_text("edited")
    with command("--load", saved, "--budget", "dense") as server:
        chat, limits = server.openai.chat.completions, {"max_tokens": 8, "temperature": 0}
        assert [model.id for model in server.openai.models.list()] == [model_folder(), "project"]
        assert "a.txt (changed)" in server.log()
        about = chat.create(model="project", messages=[{"role": "system", "content": "Be brief."}, *question], **limits)
        spelled_out = [{"role": "user", "content": f"{text}\n\nBe brief.\n\nWhy?"}]
        plain = chat.create(model="any", messages=spelled_out, reasoning_effort="none", **limits)
        assert about.model == "project" and about.usage.prompt_tokens_details.cached_tokens > 1500
        assert (about.choices, about.usage.prompt_tokens) == (plain.choices, plain.usage.prompt_tokens)
        count = server.anthropic.messages.count_tokens(model="project", system="Be brief.", messages=question)
        assert count.input_tokens == about.usage.prompt_tokens
        tools = [{"type": "function", "function": {"name": "f"}}]
        with_tools = chat.create(model="project", messages=question, tools=tools, **limits)
        assert with_tools.usage.prompt_tokens_details.cached_tokens > 1500
        assert "only chats" in str(server.json("/v1/completions", {"model": "project", "prompt": "a"}, 400))
