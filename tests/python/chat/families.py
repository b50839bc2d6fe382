"""Small tokenizers with chat templates in each family's format, and ways to play a model's part."""

import functools
import itertools

import tokenizers
import transformers

from chat.agent_templates import AGENT_FAMILIES
from sparse_kv.chat.events import as_message
from sparse_kv.chat.processor import ChatProcessor
from sparse_kv.chat.request import ChatRequest
from sparse_kv.engine.outputs import RequestOutput

CORPUS = """The quick brown fox jumps over the lazy dog, and it's 1234567 steps to the river.\n\n    def f(x):\n\t\tpass
{"name": "write", "arguments": {"text": "hello", "count": 42}} assistant user system 你好，世界。 café --------  """  # noqa: RUF001
WORDS = r"'s|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"

TOOL_LIST = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}{{ how }}<|im_end|>\n{% endif %}"
# It drops a developer's message, as granite's does.
HERMES = (
    TOOL_LIST
    + """{% for m in messages if m.role != 'developer' %}<|im_start|>{{ m.role }}
{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}{% for c in m.tool_calls %}
{{ '\n' if m.content or not loop.first }}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}{% endif %}"""
)
# It writes the date, and drops later system messages and every call, as SmolLM3's does.
DATED = (
    """{% set how = 'Write <tool_call>\n{"name": ...}\n</tool_call>' %}Today is {{ strftime_now("%d %B %Y") }}.\n"""
    + TOOL_LIST
    + """{% for m in messages if m.role != 'system' or messages[0] is sameas m %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"""
)
# It refuses a later system message, and its prompt ends in <think>, as Qwen3.5's does.
XML = (
    TOOL_LIST
    + """{% for m in messages %}{{ raise_exception('late') if m.role == 'system' and not loop.first }}<|im_start|>
{{- m.role }}
{{ m.content }}{% for c in m.tool_calls %}<tool_call>
<function={{ c.function.name }}>
{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>
{{ v if v is string else v | tojson }}
</parameter>
{% endfor %}</function>
</tool_call>{{ '\n' if not loop.last }}{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
<think>
{{ '\n</think>\n\n' if enable_thinking is false }}{% endif %}"""
)
# It takes one call a message, and drops the text beside it.
LLAMA = """{{ tools | tojson if tools }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>

{% if m.tool_calls %}{{ raise_exception('one call') if m.tool_calls[1] }}{% set f = m.tool_calls[0].function %}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}{% else %}{{ m.content }}{% endif %}<|eot_id|>
{%- endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"""
GEMMA = """{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}
{%- for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}}{% elif v is sequence %}[
{%- for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}
{% endmacro %}{{ tools | tojson if tools }}{% for m in messages %}<|turn>{{ m.role | replace('assistant', 'model') }}
{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}<tool_call|>
{%- endfor %}{{ m.content }}<turn|>
{% endfor %}{% if add_generation_prompt %}<|turn>model
{{ '<|channel>thought\n<channel|>' if enable_thinking is false }}{% endif %}"""
# It needs each tool's description, and drops all calls of a message but the first, and later system messages.
HARMONY = """Reasoning: {{ reasoning_effort or 'medium' }}{% for t in tools or [] %}
{{ t.function.name + ': ' + t.function.description }}{% endfor %}
{% for m in messages if m.role != 'system' or messages[0] is sameas m %}{% if m.tool_calls %}
{{ '<|start|>assistant<|channel|>analysis<|message|>' + m.thinking + '<|end|>' if m.thinking }}<|start|>assistant to=
{{- 'functions.' + m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>
{{- m.tool_calls[0].function.arguments | tojson }}<|call|>{% else %}<|start|>{{ m.role }}
{{- '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}
{{ '<|start|>assistant' if add_generation_prompt }}"""
# It knows two roles, which must take turns, and no tools.
STRICT = """{% for m in messages %}{{ raise_exception('take turns') if m.role != loop.cycle('user', 'assistant') }}
{{- '<|im_start|>' + m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant\n"""

CHATML = ["<|im_end|>", "<|im_start|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
FAMILIES = {  # the template, the special tokens (the end token first), and other added tokens
    "hermes": (HERMES, CHATML, [*TAGS, "<b>"]),
    "spelled": (HERMES, CHATML, []),
    "dated": (DATED, CHATML, TAGS),
    "xml": (XML, CHATML, TAGS),
    "llama": (LLAMA, ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"], []),
    "gemma": (GEMMA, ["<turn|>", "<|turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'], []),
    "harmony": (HARMONY, [f"<|{x}|>" for x in ("call", "start", "end", "channel", "message", "constrain")], []),
    "strict": (STRICT, CHATML, []),
}

SCHEMA = {
    "type": "object",
    "properties": {"count": {"type": "integer"}, "text": {"type": "string"}},
    "required": ["text"],
    "additionalProperties": False,
}
USER = [{"role": "user", "content": "Hello"}]


def tool(name="write", parameters=SCHEMA, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def call(id, name="write", arguments="{}"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


@functools.cache
def tokenizer_of(family):
    template, special, added = (FAMILIES | AGENT_FAMILIES)[family]
    pre = tokenizers.pre_tokenizers
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    words = pre.Split(tokenizers.Regex(WORDS), "isolated")
    backend.pre_tokenizer = pre.Sequence([words, pre.ByteLevel(add_prefix_space=False, use_regex=False)])
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator([CORPUS], trainer)
    backend.add_special_tokens([*special, "<|pad|>"])
    backend.add_tokens(added)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=special[0], chat_template=template)


def new_processor(tokenizer, **options):
    return ChatProcessor(tokenizer, None, [tokenizer.eos_token_id], len(tokenizer) + 7, **options)


@functools.cache
def processor_of(family):
    return new_processor(tokenizer_of(family))


def prepare(family, messages=USER, **fields):
    return processor_of(family).prepare(ChatRequest(messages, **fields))


def prompt_text(family, messages=USER, **fields):
    return tokenizer_of(family).decode(prepare(family, messages, **fields).token_ids)


def ids_of(family, text):
    return tokenizer_of(family).encode(text, add_special_tokens=False)


def output(token_ids=(), text="", finish_reason=None, stop_string=None):
    return RequestOutput(0, token_ids=list(token_ids), text=text, finish_reason=finish_reason, stop_string=stop_string)


def parse(family, answer, reason="stop", cuts=None, **fields):
    """The reasoning, text, calls and finish reason of an answer, given as text or tokens.

    It arrives a token at a time, or with all tokens first and then the text in pieces that end at `cuts`.
    """
    tokenizer, parser = tokenizer_of(family), prepare(family, **fields).parser
    ids = ids_of(family, answer) if isinstance(answer, str) else answer
    if cuts is None:
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=False)
        outputs = [output([token], stream.step(tokenizer.backend_tokenizer, token) or "") for token in ids]
    else:
        text = tokenizer.decode(ids)
        outputs = [output(ids), *(output([], text[a:b]) for a, b in itertools.pairwise([0, *sorted(cuts), None]))]
    message = as_message([x for each in [*outputs, output(finish_reason=reason)] for x in parser.feed(each)])
    calls = [(x["function"]["name"], x["function"]["arguments"]) for x in message["tool_calls"]]
    return message["reasoning"], message["text"], calls, message["finish_reason"]
