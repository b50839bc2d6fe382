"""Tool calls on a served index, where the tools follow the document, beside the same requests with the tools first.

python bench/index_tools.py --quantize int8

A call is right if it is the only one, and has the expected tool and arguments. Ten requests need an argument that
only the document has, and `looked_up` counts the right calls among those.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai

import harness
from server_rig import GRANITE, served
from sparse_kv.documents.sources import Selection, gather
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.model import Model

SYSTEM = {"role": "system", "content": "You are a coding agent in the user's repository. Act through the tools."}
MODULES = {  # a function and a constant each
    "billing": ("charge_card", "RETRY_LIMIT"),
    "basket": ("add_item", "MAX_ITEMS"),
    "courier": ("track_parcel", "POLL_SECONDS"),
    "mailer": ("send_receipt", "SMTP_PORT"),
    "members": ("reset_password", "TOKEN_HOURS"),
    "reviews": ("flag_spam", "MIN_WORDS"),
    "stock": ("reorder_goods", "LOW_MARK"),
    "taxes": ("compute_vat", "RATE_PERCENT"),
    "vouchers": ("redeem_code", "CODE_LENGTH"),
    "web": ("render_page", "PAGE_SIZE"),
}
SOURCE = '''"""The shop's {name} service."""

import logging

from shop.database import connect

logger = logging.getLogger(__name__)
{constant} = {value}


def {function}(order_id, options=None):
    """Runs once for each order, and records the result."""
    with connect() as database:
        order = database.orders.get(order_id)
        if order is None:
            logger.warning("order %s was not found", order_id)
            return None
        result = order.apply("{function}", limit={constant}, **(options or {{}}))
        database.events.append((order_id, result.status))
    return result
'''
FUNCTIONS = {  # each one's description, and its argument's name and description
    "open_file": ("Open a file in the editor.", "path", "The file's path."),
    "delete_file": ("Delete a file.", "path", "The file's path."),
    "search": ("Search the issue tracker.", "query", "The words to find."),
    "run_command": ("Run a shell command.", "command", "The command line."),
}
CASES = [  # a request, the tool that it needs, and what the argument must hold
    ("Open the file that defines track_parcel.", "open_file", "courier.py"),
    ("Open the file that defines redeem_code.", "open_file", "vouchers.py"),
    ("Open the file in which SMTP_PORT is set.", "open_file", "mailer.py"),
    ("I want to change LOW_MARK. Open its file.", "open_file", "stock.py"),
    ("Show me compute_vat in the editor.", "open_file", "taxes.py"),
    ("Open basket.py.", "open_file", "basket.py"),
    ("Delete the file that defines flag_spam.", "delete_file", "reviews.py"),
    ("We no longer need render_page. Remove its file.", "delete_file", "web.py"),
    ("Delete the file that sets TOKEN_HOURS.", "delete_file", "members.py"),
    ("Delete billing.py.", "delete_file", "billing.py"),
    ("Search the issue tracker for timeout.", "search", "timeout"),
    ("Are there any issues about refunds?", "search", "refund"),
    ("Search the issues for the name of the function in billing.py.", "search", "charge_card"),
    ("Run pytest.", "run_command", "pytest"),
    ("Run git status.", "run_command", "git status"),
    ("Run ruff on the file that defines add_item.", "run_command", "basket.py"),
]


def tool(name: str, description: str, argument: str, meaning: str) -> Any:
    properties = {argument: {"type": "string", "description": meaning}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def measure(url: str, what: str, model: str, opening: str = "") -> dict[str, Any]:
    """Sends the first request alone, so that the others share its prefix. `opening` begins the user's message."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    tools = [tool(name, *rest) for name, rest in FUNCTIONS.items()]

    def send(question: str) -> Any:
        messages: Any = [SYSTEM, {"role": "user", "content": opening + question}]
        return client.chat.completions.create(model=model, messages=messages, tools=tools, temperature=0, max_tokens=48)

    with ThreadPoolExecutor(len(CASES)) as threads:
        replies = [send(CASES[0][0]), *threads.map(send, [question for question, *_ in CASES[1:]])]
    right_tools = right_calls = looked_up = 0
    for reply, (question, name, wanted) in zip(replies, CASES, strict=True):
        calls = [call.function for call in reply.choices[0].message.tool_calls or ()]
        right_tools += (chosen := [call.name for call in calls] == [name])
        right_calls += (right := chosen and wanted in str(json.loads(calls[0].arguments).get(FUNCTIONS[name][1])))
        looked_up += right and wanted not in question
        if not right:
            print(f"{what}: {question} -> {calls or reply.choices[0].message.content!r}", file=sys.stderr)
    read = [reply.usage.prompt_tokens - reply.usage.prompt_tokens_details.cached_tokens for reply in replies]
    counts = {"requests": len(CASES), "right_tool": right_tools, "right_call": right_calls, "looked_up": looked_up}
    tokens = {"prompt": replies[0].usage.prompt_tokens, "first_read": read[0], "later_read": max(read[1:])}
    return {"what": what} | counts | tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    report = harness.Report(args.output, "index_tools")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "shop")).mkdir()
        for i, (name, (function, constant)) in enumerate(MODULES.items()):
            text = SOURCE.format(name=name, function=function, constant=constant, value=7 * i + 3)
            (folder / f"{name}.py").write_text(text)
        saved, flags = f"{folder}.skv", ["--model", args.model, "--quantize", args.quantize or "none"]
        subprocess.run([sys.executable, "-m", "sparse_kv", "index", folder, "-o", saved, *flags], check=True)
        document = "".join(gather(Selection([str(folder)])).sections()).strip()

        def start() -> Engine:
            return Engine(Model(args.model, quantize=args.quantize, max_model_len=4096))

        with served(start, {"shop": saved}) as (_, call):
            report.add(**call(measure, "an index", "shop"))
            report.add(**call(measure, "tools first", "plain", f"{document}\n\n"))


if __name__ == "__main__":
    main()
