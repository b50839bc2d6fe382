"""Chat templates with the habits that break an agent's loop, and how each one's model writes an answer."""

import json

# `ns.asked` is the last user's message. Reasoning before it is dropped.
LAST_USER = """{% set ns = namespace(asked=-1, turn=0) %}{% for m in messages %}{% if m.role == 'user' %}
{% set ns.asked = loop.index0 %}{% endif %}{% endfor %}"""
# It refuses a later system message, needs a user's message, and ends each call with a line break.
THINKER = (
    LAST_USER
    + """{{ raise_exception('no question') if ns.asked < 0 }}{{ tools | tojson if tools }}
{%- for m in messages %}{{ raise_exception('late') if m.role == 'system' and not loop.first }}<|im_start|>{{ m.role }}
{% if m.reasoning_content and loop.index0 > ns.asked %}<think>
{{ m.reasoning_content }}
</think>

{% endif %}{{ m.content }}{% for c in m.tool_calls %}<tool_call>
<function={{ c.function.name }}>
{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>
{{ v }}
</parameter>
{% endfor %}</function>
</tool_call>
{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
<think>
{{ '\n</think>\n\n' if enable_thinking is false }}{% endif %}"""
)
# Results stand inside the model's turn, and only right after their calls. Text comes after them, and ends the turn.
ONE_TURN = (
    LAST_USER
    + """{% set ns.open = false %}{{ tools | tojson if tools }}{% for m in messages %}{% if m.role == 'tool' %}
{% elif m.role != 'assistant' %}{{ '<turn|>' if ns.open }}{% set ns.open = false %}<|turn>{{ m.role }}
{{ m.content }}<turn|>{% else %}{{ '<|turn>model\n' if not ns.open }}
{%- if m.reasoning_content and loop.index0 > ns.asked %}<|channel>thought
{{ m.reasoning_content }}
<channel|>{% endif %}{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ '{' }}
{%- for k, v in c.function.arguments | dictsort %}{{ k }}:
{%- if v is string %}<|"|>{{ v }}<|"|>{% else %}{{ v }}{% endif %}{{ ',' if not loop.last }}{% endfor %}}<tool_call|>
{%- endfor %}{% if m.tool_calls %}<|tool_response>{% for r in messages[loop.index:] %}
{% if r.role != 'tool' %}{% break %}{% endif %}{{ r.content }}<tool_response|>{% endfor %}{% endif %}
{{ m.content ~ '<turn|>' if m.content }}{% set ns.open = not m.content %}{% endif %}{% endfor %}
{{ '<|turn>model\n' if add_generation_prompt and not ns.open and messages[-1].role != 'tool' }}"""
)
# A message without calls is final, and drops all reasoning before it. It joins an enum's default to a string.
CHANNELS = """{% for t in tools or [] %}{{ t.function.name }}
{%- for key, p in t.function.parameters.properties.items() %} {{ key }}{{ ' // ' + p.description if p.description }}
{{- ' = ' + p.default if p.enum and p.default is defined }}{% endfor %}{% endfor %}
{% for m in messages if m.role != 'system' or messages[0] is sameas m %}{% if m.tool_calls %}
{{ raise_exception('one or the other') if m.content and m.thinking }}
{%- set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list %}
{% if (m.content or m.thinking) and not later %}<|start|>assistant<|channel|>analysis<|message|>
{{- m.content or m.thinking }}<|end|>{% endif %}<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}
{{- '<|channel|>commentary json<|message|>' }}{{ m.tool_calls[0].function.arguments | tojson }}<|call|>
{%- else %}{{ raise_exception('no call') if m.role == 'tool' and loop.previtem.role == 'user' }}<|start|>{{ m.role }}
{{- '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}
{{ '<|start|>assistant' if add_generation_prompt }}"""
GLM = (
    LAST_USER
    + """{{ tools | tojson if tools }}{% for m in messages %}<|{{ m.role | replace('tool', 'observation') }}|>
{%- if m.role == 'assistant' %}{{ gap }}<think>{{ m.reasoning_content if loop.index0 > ns.asked }}</think>{% endif %}
{{ gap ~ m.content if m.content }}{% for c in m.tool_calls %}{{ gap }}<tool_call>{{ c.function.name ~ gap }}
{%- for k, v in c.function.arguments.items() %}<arg_key>{{ k }}</arg_key>{{ gap }}<arg_value>{{ v }}</arg_value>
{{- gap }}{% endfor %}</tool_call>{% endfor %}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"""
)
# Roles take turns, ids have nine characters, a last user's message holds the system's, and calls have no text.
MISTRAL = """{% set ns = namespace(turn=0) %}{{ tools | tojson if tools }}{% for m in messages %}
{% if m.role == 'system' %}{{ raise_exception('late') if not loop.first }}{% elif m.role == 'tool' %}
{{ raise_exception('id') if m.tool_call_id | length != 9 }}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]
{%- elif m.tool_calls %}[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}</s>{% else %}
{{ raise_exception('take turns') if (m.role == 'user') != (ns.turn is even) }}{% set ns.turn = ns.turn + 1 %}
{% if m.role == 'user' %}[INST]{{ messages[0].content ~ '\n\n' if loop.last and messages[0].role == 'system' }}
{{- m.content }}[/INST]{% else %} {{ m.content }}</s>{% endif %}{% endif %}{% endfor %}"""
MISTRAL_ARGS = """{{ tools | tojson if tools }}{% for m in messages %}{% if m.role == 'assistant' %}
{{ '[THINK]' ~ m.thinking ~ '[/THINK]' if m.thinking }}{{ m.content }}{% for c in m.tool_calls %}[TOOL_CALLS]
{{- c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}</s>
{%- else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"""
PYTHONIC = """{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}
{{ '<think>' ~ m.thinking ~ '</think>' if m.thinking }}{{ m.content }}{% if m.tool_calls %}<|tool_call_start|>[
{%- for c in m.tool_calls %}{{ c.function.name }}({% for k, v in c.function.arguments.items() %}{{ k }}=
{{- "'" ~ v ~ "'" if v is string else v }}{{ ', ' if not loop.last }}{% endfor %}){{ ', ' if not loop.last }}
{%- endfor %}]<|tool_call_end|>{% endif %}<|im_end|>
{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"""

CHATML, THINK = ["<|im_end|>", "<|im_start|>"], ["<think>", "</think>"]
GLM_TOKENS = (
    ["<|observation|>", "<|system|>", "<|user|>", "<|assistant|>"],
    [*THINK, *(f"<{end}{tag}>" for tag in ("tool_call", "arg_key", "arg_value") for end in ("", "/"))],
)
MISTRAL_TOKENS = ["</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"]
GEMMA_TAGS = [x for tag in ("turn", "channel", "tool_call", "tool_response") for x in (f"<{tag}|>", f"<|{tag}>")]
AGENT_FAMILIES = {  # as chat.families.FAMILIES
    "thinker": (THINKER, CHATML, [*THINK, "<tool_call>", "</tool_call>"]),
    "one turn": (ONE_TURN, [*GEMMA_TAGS, '<|"|>'], []),
    "channels": (CHANNELS, [f"<|{x}|>" for x in ("call", "start", "end", "channel", "message", "constrain")], []),
    "glm": ("{% set gap = '\n' %}" + GLM, *GLM_TOKENS),
    "glm without gaps": ("{% set gap = '' %}" + GLM, *GLM_TOKENS),
    "mistral": (MISTRAL, MISTRAL_TOKENS, []),
    "mistral args": (MISTRAL_ARGS, [*MISTRAL_TOKENS, "[ARGS]", "[THINK]", "[/THINK]"], []),
    "pythonic": (PYTHONIC, CHATML, [*THINK, "<|tool_call_start|>", "<|tool_call_end|>"]),
}


def answer_of(family, thought, text, calls):
    """What a family's model writes. `calls` are names and arguments, whose values are integers or plain strings."""

    def each(call, argument="", comma="", between=""):
        def written(name, arguments):
            pairs = (argument.format(k=k, v=v, gemma=repr(v).replace("'", '<|"|>')) for k, v in arguments.items())
            return call.format(name=name, json=json.dumps(arguments), arguments=comma.join(pairs))

        return between.join(written(*x) for x in calls)

    gap = "\n" if family == "glm" else ""
    match family:
        case "thinker":
            call = "<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>\n"
            return f"{thought}\n</think>\n\n{text}" + each(call, "<parameter={k}>\n{v}\n</parameter>\n")
        case "one turn":
            written = each("<|tool_call>call:{name}{{{arguments}}}<tool_call|>", "{k}:{gemma}", ",")
            return f"<|channel>thought\n{thought}\n<channel|>{text}{written}"
        case "channels":
            said = f"<|start|>assistant<|channel|>commentary<|message|>{text}<|end|>" if text else ""
            written = each("<|start|>assistant to=functions.{name}<|channel|>commentary json<|message|>{json}")
            final = f"<|start|>assistant<|channel|>final<|message|>{text}"
            return f"<|channel|>analysis<|message|>{thought}<|end|>" + (said + written if calls else final)
        case "glm" | "glm without gaps":
            argument = "<arg_key>{k}</arg_key>_<arg_value>{v}</arg_value>_".replace(">_", ">" + gap)
            written = each(gap + "<tool_call>{name}" + gap + "{arguments}</tool_call>", argument)
            return f"{gap}<think>{thought}</think>{text and gap + text}{written}"
        case "mistral":
            written = each('{{"name": "{name}", "arguments": {json}}}', between=", ")
            return (text and f" {text}") + (written and f"[TOOL_CALLS] [{written}]")
        case "mistral args":
            return f"[THINK]{thought}[/THINK]{text}" + each("[TOOL_CALLS]{name}[ARGS]{json}")
        case "pythonic":
            written = each("{name}({arguments})", "{k}={v!r}", ", ", ", ")
            return f"<think>{thought}</think>{text}" + (written and f"<|tool_call_start|>[{written}]<|tool_call_end|>")
        case "hermes" | "dated":
            written = each('<tool_call>\n{{"name": "{name}", "arguments": {json}}}\n</tool_call>', between="\n")
            return "\n".join(filter(None, (text, written)))
        case "llama":
            return each('{{"name": "{name}", "parameters": {json}}}') or text
