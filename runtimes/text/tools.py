"""Tools in the OpenAI form, and the calls that a model makes to them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from edgekit.errors import InputError

MOST_TOOLS = 512


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default="", compare=False)
    """Nine letters and digits, which a result may give as its `tool_call_id`."""


class Tools:
    def __init__(self, tools: object, choice: object) -> None:
        """`choice` is auto, none, required, or a tool's name."""
        if not isinstance(tools, Sequence) or isinstance(tools, str):
            raise InputError("tools must be a list of functions.")
        if len(tools) > MOST_TOOLS:
            raise InputError(f"There are {len(tools)} tools, and the limit is {MOST_TOOLS}.")
        functions = [_function(number, tool) for number, tool in enumerate(tools, 1)]
        schemas = {function["name"]: function.get("parameters") or {} for function in functions}
        if len(schemas) < len(functions):
            raise InputError("Two tools have the same name.")
        if reserved := schemas.keys() & {"auto", "none", "required"}:
            raise InputError(f"A tool cannot be named {min(reserved)}, which is a tool_choice.")
        if choice not in ("auto", "none", *["required"] * bool(functions), *schemas):
            raise InputError(f"tool_choice must be auto, none, required or the name of a given tool, not {choice!r}.")
        self.described = [{"type": "function", "function": function} for function in functions]
        self.callable = {name: schema for name, schema in schemas.items() if choice in ("auto", "required", name)}
        """The schema of the arguments, for each tool that the model may call."""
        self.must_be_called = choice not in ("auto", "none")


def call_id(text: str) -> str:
    """An id that derives from the text, in the only shape that Mistral's templates take."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


def _function(number: int, tool: object) -> dict[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise InputError(f"Tool {number} must be a function with a name.")
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise InputError(f"The parameters of the tool {function['name']} must be the JSON Schema of an object.")
    try:
        return dict(json.loads(json.dumps(dict(function))))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The tool {function['name']} is not JSON: {error}.") from error
