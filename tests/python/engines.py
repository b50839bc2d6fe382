"""Tiny models in folders, for the engine to load, each beside the unmodified model."""

import contextlib
import copy
import functools
import random
import tempfile

import tokenizers
import torch
import transformers

import models
from sparse_kv import LLM, EvictionPolicy, SamplingParams, get_context, load

FAMILIES = models.FAMILIES | {
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True},
    "mixtral": {"num_local_experts": 4},
    "qwen3_5_text": models.HYBRIDS["qwen3_5_text"],
    "qwen3_5_moe_text": models.HYBRIDS["qwen3_5_moe_text"],
    "qwen3_moe": models.EXPERTS,
    "gemma4_text": models.HYBRIDS["gemma4_text"],
    "gemma3n_text": models.GEMMA3N,
}
SMALL = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.15, "tie_word_embeddings": False}


def tokenizer():
    """One printable character a token."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({chr(0x100 + i): i for i in range(256)}, []))
    inner.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


def build(family, **changes):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(
        family, **copy.deepcopy(models.SIZES | SMALL | FAMILIES[family] | changes)
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if ".conv.conv." in name:
            parameter.data.normal_(0, 0.5)
    models.sharpen(model)
    return model


@functools.cache
def _saved(family):
    folder, model = tempfile.TemporaryDirectory(), build(family)
    model.save_pretrained(folder.name)
    if family == "llama":
        tokenizer().save_pretrained(folder.name)
    return folder, model


def folder(family="llama"):
    return _saved(family)[0].name


def stock_model(family="llama"):
    return _saved(family)[1]


def engine(family="llama", **options):
    """As users get it: sparse past 1,024 tokens, in Q8_0, and with drafts."""
    return load(folder(family), **{"device": "cpu"} | options)


def exact_engine(family="llama", **options):
    """Dense and unquantized, for comparisons that would show the rounding of Q8_0."""
    return engine(family, **{"kv_type": None, "budget": "dense"} | options)


def config_engine(family="llama", **fields):
    """With nano-vllm's settings, and its Context: dense, unquantized, and without drafts."""
    return LLM(folder(family), **{"kvcache_block_size": 256, "max_num_seqs": 16, "device": "cpu"} | fields)


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(2, 256), k=length)


def greedy(count, **fields):
    return SamplingParams(temperature=0, max_tokens=count, **fields)


def run(llm, prompts, count=8):
    params = [greedy(each) for each in count] if isinstance(count, list) else greedy(count)
    return [output["token_ids"] for output in llm.generate(prompts, params, use_tqdm=False)]


def assert_stock(family, prompts, answers):
    """One pass of the unmodified model over a prompt and its answer picks each of the answer's tokens."""
    model = stock_model(family) if isinstance(family, str) else family
    for ids, answer in zip(prompts, answers, strict=True):
        logits = models.logits(model, torch.tensor([[*ids, *answer[:-1]]]), use_cache=False)
        assert answer and logits[0, len(ids) - 1 :].argmax(-1).tolist() == answer


def drain(llm):
    finished = {}
    while not llm.is_finished():
        finished.update(llm.step()[0])
    return finished


@contextlib.contextmanager
def passes(llm):
    """The context of each forward pass."""
    seen = []
    hook = llm.model.register_forward_pre_hook(lambda *_: seen.append(copy.copy(get_context())))
    yield seen
    hook.remove()


def tokens_read(contexts):
    return sum(int(context.cu_seqlens_q[-1]) for context in contexts)


def worker(llm):
    return llm._engine.executor.worker


class Newest(EvictionPolicy):
    """Evicts the highest id, and keeps a list of what it is told."""

    def __init__(self):
        self.events = []

    def on_block_allocated(self, block_id, step):
        self.events.append(("allocated", block_id, step))

    def on_block_access(self, block_id, step):
        self.events.append(("access", block_id, step))

    def select_victim(self, candidates):
        return max(candidates)

    def on_block_evicted(self, block_id):
        self.events.append(("evicted", block_id))


class Absent(EvictionPolicy):
    def select_victim(self, candidates):
        return 99


def outputs(llm, ids, params):
    """Runs one request to its end, and returns all its outputs."""
    seen = []
    llm.add_request(ids, params, on_output=seen.append)
    drain(llm)
    return seen


def cached_tokens(llm, ids, family="llama", count=3):
    """Runs a prompt, checks its answer against the unmodified model, and returns how much of it was not computed."""
    seen = outputs(llm, ids, greedy(count))
    assert_stock(family, [ids], [[token for output in seen for token in output.token_ids]])
    return seen[-1].cached_tokens


@contextlib.contextmanager
def forcing(llm, tokens):
    """Makes a lone request generate these tokens."""
    left = iter(tokens)
    with llm.model.lm_head.register_forward_hook(lambda *call: call[-1].index_fill(-1, torch.tensor(next(left)), 1e4)):
        yield
