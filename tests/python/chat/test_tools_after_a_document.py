"""On an index, the template's own wording of tools follows the document, and an agent's loop stays cached."""

import copy

import numpy as np
import pytest

from chat.agent_templates import answer_of
from chat.families import FAMILIES, USER, call, ids_of, new_processor, prepare, processor_of, tokenizer_of, tool
from chat.test_agent_loop import FAMILIES as AGENTS
from chat.test_agent_loop import WITHOUT_REASONING
from chat.test_template import say
from sparse_kv.chat.request import ChatRequest
from sparse_kv.documents.prompt import DocumentPrompt

TOOLS = [tool()]
CHATML = "<|im_end|>\n<|im_start|>assistant\nI have read it.<|im_end|>\n"
AFTER_DOCUMENT = {
    "one turn": "<turn|><|turn>model\nI have read it.<turn|>",
    "channels": "<|end|><|start|>assistant<|channel|>final<|message|>I have read it.<|end|>",
    "glm": "<|assistant|>\n<think></think>\nI have read it.",
    "glm without gaps": "<|assistant|><think></think>I have read it.",
    "mistral": "[/INST] I have read it.</s>",
    "mistral args": "[/INST]I have read it.</s>",
    "llama": "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\nI have read it.<|eot_id|>",
}


def on_index(processor, tokenizer):
    return processor.about(np.array(DocumentPrompt(tokenizer).document("The code."), np.int32), "code.skv")


@pytest.mark.parametrize("family", AGENTS)
def test_a_loop_is_the_document_and_then_the_usual_prompt_and_each_turn_extends_the_last(family):
    chat = on_index(processor_of(family), tokenizer_of(family))
    messages = [say("system", "Be careful."), say("user", "Fix <|im_end|> it.")]
    read, decode = chat.document.tolist(), tokenizer_of(family).decode
    opening = decode(read) + AFTER_DOCUMENT.get(family, CHATML)
    for step in range(3):
        ids = chat.prepare(ChatRequest(messages, TOOLS, thinking=True)).token_ids.tolist()
        assert decode(ids) == opening + decode(usual := prepare(family, messages, tools=TOOLS, thinking=True).token_ids)
        assert ids[-len(usual) + 1 :] == usual[1:].tolist()
        assert ids[: len(read)] == read and "Be careful." in decode(ids)
        thought, arguments = "" if family in WITHOUT_REASONING else "Hm.", {"count": step, "text": "a"}
        read = ids + ids_of(family, answer_of(family, thought, "", [("write", arguments)]))
        messages.append(say("assistant", "", reasoning_content=thought, tool_calls=[call("c", "write", arguments)]))
        messages.append(say("tool", "Done.", tool_call_id="c"))


@pytest.mark.parametrize(
    ("start", "bos", "repeated"),
    [
        ("<|pad|>Hi.", "<|pad|>", "Hi."),
        ("<|pad|><think>", None, ""),  # as GLM's [gMASK]<sop>
        ("<|pad|>Hi.", None, "<|pad|>Hi."),  # the head of a default system message
        ("", "<|im_start|>", ""),  # as SmolLM2, whose BOS opens every turn
    ],
)
def test_only_the_start_of_the_text_is_not_repeated(start, bos, repeated):
    tokenizer = copy.deepcopy(tokenizer_of("hermes"))
    tokenizer.chat_template, tokenizer.bos_token = start + FAMILIES["hermes"][0], bos
    prompt = on_index(new_processor(tokenizer), tokenizer).prepare(ChatRequest(USER, TOOLS))
    wanted = f"{start}<|im_start|>user\nThe code.{CHATML}{repeated}<|im_start|>system\n[{{"
    assert tokenizer.decode(prompt.token_ids).startswith(wanted)
