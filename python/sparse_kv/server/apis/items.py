"""The items and tools of a /v1/responses request, and the conversation that they make."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from sparse_kv.chat.content import readable, text_of
from sparse_kv.chat.messages import CUSTOM_INPUT
from sparse_kv.chat.schemas import at
from sparse_kv.chat.validation import JsonObject
from sparse_kv.server.apis.body import Json, Verbosity, function_tool, log_once, unsupported


class Tool(JsonObject):
    """A function, a custom tool that takes free text, a namespace of those, or a kind of tool that is skipped."""

    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    tools: list["Tool"] = Field(default_factory=list)

    def callable_tools(self) -> Iterator[tuple[str | None, "Tool"]]:
        """Yields each tool with its namespace. Tools that only OpenAI can run are skipped, not refused."""
        namespace, tools = (self.name, self.tools) if self.type == "namespace" else (None, [self])
        for tool in tools:
            if tool.type in ("function", "custom"):
                yield namespace, tool
            else:
                log_once(f"skipping tools of the type {tool.type!r:.60}")

    def chat_tool(self, name: str) -> Json:
        """Open models know only functions, so a custom tool becomes one with a single string as its argument."""
        if self.type == "function":
            return function_tool(name, self.description, self.parameters, self.strict)
        about, grammar = "The tool's whole input, as plain text.", at(self.model_extra, "format")
        if definition := at(grammar, "definition"):
            about += f" It must match this {at(grammar, 'syntax')} grammar:\n{definition}"
        properties = {CUSTOM_INPUT: {"type": "string", "description": about}}
        schema = {"type": "object", "properties": properties, "required": [CUSTOM_INPUT]}
        return function_tool(name, self.description, schema, strict=False)


class TextOptions(JsonObject):
    """The answer's format."""

    format: Json = Field(default_factory=lambda: {"type": "text"})
    verbosity: Verbosity = "medium"


class ReasoningOptions(JsonObject):
    """How much the model reasons."""

    effort: str | None = None


class Message(JsonObject):
    """A message of any role."""

    role: str
    content: str | list[Json]


class Call(JsonObject):
    """A call that the model made: of a function, with `arguments`, or of a custom tool, with `input`."""

    type: Literal["function_call", "custom_tool_call"]
    call_id: str = ""
    name: str
    namespace: str | None = None
    arguments: Any = None
    input: str = ""


class Text(JsonObject):
    """A part of the model's reasoning."""

    text: str


class Reasoning(JsonObject):
    """The model's reasoning in an earlier reply."""

    content: list[Text] = Field(default_factory=list)
    summary: list[Text] = Field(default_factory=list)


class MoreTools(JsonObject):
    """Tools that the conversation adds, by themselves or as the result of a search for them."""

    type: Literal["additional_tools", "tool_search_output"]
    call_id: str | None = None
    tools: list[Tool] = Field(default_factory=list)


class ToolEntry(JsonObject):
    """A new tool, or a reference to an earlier one."""

    definition: Tool | None = None
    reference: Json | None = None


class ToolUpdate(JsonObject):
    """A change to the tools."""

    replace: list[ToolEntry] | None = None
    add: list[ToolEntry] = Field(default_factory=list)
    remove: list[Json] = Field(default_factory=list)


class Update(JsonObject):
    """Settings that replace the body's own."""

    type: Literal["configuration_update"]
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions | None = None
    tools: ToolUpdate = ToolUpdate()


class OtherItem(JsonObject):
    """A call's result, or any item that another server's tools left in the conversation."""

    type: str
    call_id: str | None = None
    output: Any = None


_KINDS = {
    "message": "message",
    "reasoning": "reasoning",
    "configuration_update": "update",
    **dict.fromkeys(("function_call", "custom_tool_call"), "call"),
    **dict.fromkeys(("additional_tools", "tool_search_output"), "tools"),
}
Tools = dict[str, tuple[str | None, Tool]]  # each with its namespace, by the name that the model sees
Items = Annotated[
    list[
        Annotated[
            Annotated[Message, Tag("message")]
            | Annotated[Call, Tag("call")]
            | Annotated[Reasoning, Tag("reasoning")]
            | Annotated[MoreTools, Tag("tools")]
            | Annotated[Update, Tag("update")]
            | Annotated[OtherItem, Tag("item")],
            Discriminator(lambda item: _KINDS.get(str(at(item, "type") or "message"), "item")),
        ]
    ],
    BeforeValidator(lambda value: [{"role": "user", "content": value}] if type(value) is str else value),
]


def full_name(namespace: str | None, name: str) -> str:
    """Joins a namespace and a function's name, since chat templates know no namespaces."""
    return f"{namespace}__{name}" if namespace else name


def tools_after(tools: list[Tool], items: Items) -> Tools:
    """Returns the tools once the items have added or removed theirs."""

    def named(tools: list[Tool]) -> Tools:
        return {full_name(space, tool.name): (space, tool) for each in tools for space, tool in each.callable_tools()}

    known = named(tools)
    current = dict(known)
    for item in items:
        if isinstance(item, MoreTools):
            known |= (added := named(item.tools))
            current |= added
        elif isinstance(item, Update):
            gone = [name for tool in item.tools.remove for name in names_of(tool, current)]
            current = {name: x for name, x in current.items() if name not in gone and item.tools.replace is None}
            for entry in [*(item.tools.replace or ()), *item.tools.add]:
                known |= (added := named([entry.definition] if entry.definition else []))
                current |= added | {name: known[name] for name in names_of(entry.reference, known) if name in known}
    return current


def names_of(reference: Any, tools: Tools) -> list[str]:
    """The tools that a reference stands for: one, those of a namespace, or none if it is of a kind that is skipped."""
    if at(reference, "type") == "namespace":
        return [name for name, (space, _) in tools.items() if space == reference.get("name")]
    if at(reference, "type") in ("function", "custom"):
        return [full_name(reference.get("namespace"), reference.get("name"))]
    return []


def chat_messages(items: Items) -> list[Json]:
    """Joins the reasoning, text and calls of one reply, which are separate items here, into one message."""
    messages: list[Json] = []

    def assistant(unless_it_has: str = "") -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or (unless_it_has in last and "tool_calls" not in last):
            messages.append({"role": "assistant"})
        return messages[-1]

    def call(call_id: str, name: str, arguments: Any) -> None:
        function = {"name": name, "arguments": arguments}
        assistant().setdefault("tool_calls", []).append({"id": call_id, "function": function})

    def say(content: str | list[Json]) -> None:
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        assistant("content").setdefault("content", []).extend(parts)

    for i, item in enumerate(items):
        if isinstance(item, Call):
            arguments = item.arguments if item.type == "function_call" else {CUSTOM_INPUT: item.input}
            call(item.call_id, full_name(item.namespace, item.name), arguments)
        elif isinstance(item, Reasoning):
            message, text = assistant("reasoning_content"), "".join(x.text for x in item.content or item.summary)
            message["reasoning_content"] = message.get("reasoning_content", "") + text
        elif isinstance(item, Message):
            if item.role == "assistant":
                say(item.content)
            else:
                messages.append({"role": item.role, "content": item.content})
        elif isinstance(item, MoreTools | Update):
            if item.type == "tool_search_output":
                found = f"[These tools are available: {', '.join(tool.name for tool in item.tools)}.]"
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": found})
        elif item.type == "item_reference":
            raise unsupported(f"input[{i}].id", "nothing is stored, so set store to false and send the item itself")
        elif item.type == "compaction_trigger":
            if i == len(items) - 1:
                raise unsupported(f"input[{i}].type", "in place of a compaction_trigger, ask the model for a summary")
        elif item.type.endswith("_output"):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text_of(item.output)})
        else:
            fields = item.model_dump(exclude_unset=True)
            if item.type.endswith("_call") and item.call_id:
                call(item.call_id, fields.pop("type").removesuffix("_call"), readable(fields))
            elif item.type.endswith("_call"):  # which the other server ran itself, so no result follows
                say([fields])
            else:
                messages.append({"role": "system", "content": [fields]})
    return messages
