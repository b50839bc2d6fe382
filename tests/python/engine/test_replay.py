"""Decode steps on a CPU are recorded once and replayed, to the bits of the model's own pass."""

import contextlib
import gc
import weakref

import pytest
import torch

from engines import FAMILIES, assert_stock, build, config_engine, engine, exact_engine, greedy, prompt, run, worker
from sparse_kv.attention.batch import BatchEntry, ForwardBatch, Mode
from sparse_kv.models.recording import Recording
from sparse_kv.models.runner import replay_obstacle

PROMPTS = [prompt(30) * 3, prompt(1200), prompt(5)]


def replayed(llm):
    """The numbers of tokens for which there is a recording."""
    return sorted(tokens for tokens, _ in getattr(worker(llm)._runner, "_steps", ()))


def logprobs(llm, prompts):
    params = [greedy(6 + 3 * i, ignore_eos=True, logprobs=20) for i in range(len(prompts))]
    return [x["logprobs"] for x in llm.generate(prompts, params, use_tqdm=False)]


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_replay_gives_the_bits_of_a_pass_that_a_hook_sees(family, quantization):
    fields = {"quantization": quantization, "sparse_policy": "SKETCH", "kv_type": "Q8_0", "enable_cpu_offload": True}
    ours, watched = (config_engine(family, **fields) for _ in range(2))
    with watched.model.register_forward_pre_hook(lambda *_: None):
        assert logprobs(ours, PROMPTS) == logprobs(watched, PROMPTS)
    routes_in_python = quantization and family in ("mixtral", "gpt_oss", "qwen3_moe")  # packed experts run one by one
    assert replayed(ours) == ([] if worker(ours).spec.recurrent_layers or routes_in_python else [1, 2, 3])
    assert not replayed(watched)


def test_drafts_are_replayed_and_a_replay_runs_none_of_the_models_python(monkeypatch):
    llm, calls = exact_engine(speculative_tokens=3), []
    answer = run(llm, [prompt(40)], 12)[0]
    layer = type(llm.model.model.layers[0])
    forward = layer.forward
    monkeypatch.setattr(layer, "forward", lambda *args, **kwargs: calls.append(1) or forward(*args, **kwargs))
    assert run(llm, [prompt(40)], 12) == [answer] and len(calls) == len(llm.model.model.layers)
    ids = [7, 8, 9, 10, 11] * 40
    monkeypatch.setattr("sparse_kv.engine.drafter.PromptLookup.draft", lambda _, __, room: [9, 9, 9][: 3 * (room > 2)])
    assert_stock("llama", [ids], run(llm, [ids], 12))
    assert replayed(llm) == [1, 4]


def new_weight(model):
    model.model.norm.weight = torch.nn.Parameter(-model.model.norm.weight)


def new_data(model):
    model.lm_head.weight.data = model.lm_head.weight.data.flip(0)


def new_attribute(model):
    model.model.layers[0].self_attn.scaling *= -1


def new_forward(model):
    model.model.layers[1].mlp.forward = torch.zeros_like


def new_module(model):
    model.model.layers[1].mlp = torch.nn.Identity()


def new_hook(model):
    model.model.norm.register_forward_hook(lambda _, __, out: -out)


@pytest.mark.parametrize("change", [new_weight, new_data, new_attribute, new_forward, new_module, new_hook])
def test_a_change_to_the_model_reaches_the_next_step(change):
    llm, stock, ids = engine(), build("llama"), prompt(20, 1)
    run(llm, [prompt(20)])
    assert replayed(llm) == [1]
    change(llm.model), change(stock)
    assert_stock(stock, [ids], run(llm, [ids]))


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode])
def test_eager_steps_and_inference_mode_go_without(context):
    llm = engine(enforce_eager=context is contextlib.nullcontext)
    with context():
        assert_stock("llama", [prompt(20)], run(llm, [prompt(20)]))
    assert not replayed(llm)


def test_a_recording_does_not_keep_its_engine_alive():
    run(llm := engine(), [prompt(20)])
    runner = weakref.ref(worker(llm)._runner)
    gc.disable()
    try:
        del llm
        assert runner() is None
    finally:
        gc.enable()


def entry(tokens, mode=Mode.DECODE, draft=False):
    return BatchEntry(None, 100, tokens, mode, draft=draft)


@pytest.mark.parametrize(
    ("family", "entries", "on_cpu", "on_gpu"),
    [
        ("llama", [], None, None),
        ("llama", [entry(1)] * 4, None, None),
        ("llama", [entry(1)] * 5, "short decode", None),
        ("llama", [entry(3, draft=True)], None, None),
        ("llama", [entry(1), entry(3, draft=True)], None, "neither"),
        ("llama", [entry(3, Mode.EXTEND)], "short decode", "neither"),
        ("llama", [entry(1), entry(2, Mode.PREFILL)], "short decode", "neither"),
        ("llama", [entry(1, Mode.STREAMED_DECODE)], "short decode", "neither"),
        ("lfm2", [entry(1)], "recurrent", None),
        ("lfm2", [entry(3, draft=True)], "recurrent", None),
    ],
)
def test_the_obstacle_to_a_replay_is_named_on_each_device(family, entries, on_cpu, on_gpu):
    own = worker(engine(family))
    for device, words in [("cpu", on_cpu), ("cuda", on_gpu)]:
        obstacle = replay_obstacle(own.spec, own.backend, torch.device(device), ForwardBatch(tuple(entries)))
        assert obstacle is None if words is None else words in obstacle


def recorded(function, x):
    with torch.no_grad(), (recording := Recording()).capture():
        return recording, function(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.tensor(1.0).add_(x.sum()),
        lambda x: torch.zeros(3).index_add_(0, x.argsort()[:2], x[:2]),
        lambda x: x.topk(2).values * x.sort().indices[1:],
        lambda x: torch.cat(x.expand(2, 3).reshape(6).chunk(2)[::-1]).double().exp_(),
        lambda x: torch.mul(x, 2, out=torch.empty(3))[x.argmax()[None]],
        lambda x: (x[:, None] * 0.263 + x) * x + 7,
        lambda x: torch.add(x, x, alpha=0.3) * x.sum().double() + x.half(),
        lambda x: x * 3e38 * 3e38,
    ],
)
def test_a_replay_follows_its_input(function):
    recording, out = recorded(function, x := torch.tensor([3.0, 1.0, 2.0]))
    for seed in range(3):
        x.copy_(torch.randn(3, generator=torch.Generator().manual_seed(seed)))
        recording.replay()
        assert recording.obstacle is None and torch.equal(out, function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x[0] > 0 else -x,
        lambda x: x * x.max().item(),
        lambda x: x * x.tolist()[0],
        lambda x: torch.from_numpy(x.numpy() * 2),
        lambda x: torch.tensor([x[0], x[1]]),
        lambda x: x[x > 1],
        lambda x: x.nonzero(),
        lambda x: x[: x.argmin()],
        lambda x: (x + 1).unsqueeze_(0),
    ],
)
def test_a_pass_that_reads_values_in_python_is_noticed(function):
    assert recorded(function, torch.tensor([3.0, 1.0, 2.0]))[0].obstacle
