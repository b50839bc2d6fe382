"""Servers on loopback for the tests: in this process, with an engine that can be scripted and held, or as a command."""

import contextlib
import functools
import http.client
import json
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import anthropic
import numpy as np
import openai

import engines
from chat.families import tokenizer_of
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.model import Model
from sparse_kv.server.access import Access
from sparse_kv.server.server import listen, serving

PATIENCE = 60  # seconds after which a test that hangs fails


@functools.cache
def _saved(template, family):
    folder, tokenizer = tempfile.TemporaryDirectory(), tokenizer_of(template)
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    engines.build(family, **sizes).save_pretrained(folder.name)
    tokenizer.save_pretrained(folder.name)
    return folder


def model_folder(template="hermes", family="llama"):
    return _saved(template, family).name


def prose(length, seed=None):
    """Text of about `length` tokens, which no other test has used."""
    return "".join(random.Random(seed).choices(["#", "j", "%", "z"], k=length))


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return value


class Script:
    """Forces an answer's first tokens, which the request's own constraint has to allow."""

    def __init__(self, ids, inner, vocab_size):
        self.ids, self.inner, self.vocab_size = list(ids), inner, vocab_size

    def allowed(self):
        allowed = self.inner and self.inner.allowed()
        if not self.ids:
            return allowed
        assert allowed is None or allowed[self.ids[0]]
        return np.arange(self.vocab_size) == self.ids[0]

    def advance(self, token_id):
        del self.ids[:1]
        if self.inner:
            self.inner.advance(token_id)

    def fork(self):
        return Script(self.ids, self.inner and self.inner.fork(), self.vocab_size)


class ScriptedEngine(Engine):
    """Begins each answer with `script`, calls `before_step` on its own thread, and keeps what it was given."""

    script, before_step, prompt, params = "", None, "", None

    def __init__(self, model):
        super().__init__(model)
        self.steps = []  # each step's outputs

    def new_request(self, prompt, params, *, constraint=None, **options):
        if self.script:
            constraint = Script(self.tokenizer.encode(self.script), constraint, self.vocab_size)
        request = super().new_request(prompt, params, constraint=constraint, **options)
        self.prompt, self.params = self.tokenizer.decode(list(prompt)), params
        return request

    def step(self, *, decode_only=False):
        self.decode_only = decode_only
        if self.before_step:
            self.before_step()
        self.steps.append(outputs := super().step(decode_only=decode_only))
        return outputs


class Client:
    """The official SDKs, and plain HTTP, for the server at a port."""

    def __init__(self, port, key="none"):
        self.port, self.url, self._key = port, f"http://127.0.0.1:{port}", key

    @functools.cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self._key, max_retries=0, timeout=PATIENCE)

    @functools.cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key=self._key, max_retries=0, timeout=PATIENCE)

    def send(self, path, body=None, headers=None, method=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def fetch(self, *args, **options):
        """The status, the headers and the body."""
        with contextlib.closing(self.send(*args, **options)) as connection:
            response = connection.getresponse()
            return response.status, response.headers, response.read()

    def json(self, path, body=None, status=200):
        got, _, data = self.fetch(path, body)
        assert got == status, data
        return json.loads(data)

    def metric(self, name):
        found = re.search(rf"^sparse_kv_{re.escape(name)} (.*)", self.fetch("/metrics")[2].decode(), re.M)
        return float(found[1]) if found else 0.0


class Server(Client):
    """A server in this process."""

    def __init__(self, port, service):
        super().__init__(port)
        self.service, self.engine = service, service.engine

    def says(self, text, end="<|im_end|>"):
        self.engine.script = text + end

    def fail_next_step(self):
        def fail():
            self.engine.before_step = None
            raise ZeroDivisionError("division by zero")

        self.engine.before_step = fail

    def ended(self, outcome):
        return self.metric(f'requests_total{{outcome="{outcome}"}}')

    @contextlib.contextmanager
    def held(self):
        """Yields a function that lets the engine take a number of steps."""
        permits = threading.Semaphore(0)
        self.engine.before_step = lambda: permits.acquire(timeout=PATIENCE)
        try:
            yield permits.release
        finally:
            self.engine.before_step = None
            permits.release()


@contextlib.contextmanager
def running(template="hermes", family="llama", access=None, while_loading=None, indexes=None, **fields):
    fields = {"max_model_len": 4096, "max_num_batched_tokens": 256} | fields
    model, ready = Model(model_folder(template, family), device="cpu", num_kvcache_blocks=128, **fields), Future()

    def load():
        if while_loading:
            while_loading(Client(port))
        return ScriptedEngine(model)

    def run():
        with serving(listener, access or Access(), load, indexes) as service:
            ready.set_result(service)
            service.engine_loop.run()

    with listen("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as thread:
        port = listener.getsockname()[1]
        finished = thread.submit(run)
        until(lambda: ready.done() or (finished.done() and finished.result()))
        try:
            yield Server(port, ready.result())
        finally:
            ready.result().engine_loop.stop()
            finished.result()


@contextlib.contextmanager
def command(*arguments, key="none", prelude="", env=None):
    """Runs `sparse-kv serve` after the Python statements in `prelude`. The client has `process` and `log()`."""
    program = f"{prelude}\nfrom sparse_kv.cli.main import main; main()"
    line = [sys.executable, "-c", program, "serve", "--port", "0", "--device", "cpu", *map(str, arguments)]
    with tempfile.NamedTemporaryFile("a") as file, subprocess.Popen(line, stderr=file, env=env) as process:

        def log():
            with open(file.name) as reader:
                return reader.read()

        def port():
            assert process.poll() is None, log()
            return re.search(r"http://127\.0\.0\.1:(\d+)", log())

        try:
            client = Client(int(until(port)[1]), key)
            client.process, client.log = process, log
            yield client
        finally:
            process.kill()
