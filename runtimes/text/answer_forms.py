"""How each family marks its reasoning and its calls. A new family is a row here.

`field` says how a form is read, as a field of transformers' `response_template`. The rest says how it is written.
"""

from dataclasses import dataclass
from typing import Any

from edgekit.runtimes.text.notations import GEMMA, JSON, PYTHON, Notation, fill, tags
from edgekit.runtimes.text.tools import ToolCall


@dataclass(frozen=True)
class ReasoningForm:
    sign: str
    """What shows that a model has this form: an added token, or a text in its chat template."""
    opening: str
    closing: str
    answer_opening: str = ""
    """For a model whose whole answer is in channels: the header of the content."""
    headers: str = ""
    """A pattern for all such headers, which are no part of the content."""


THINK = ReasoningForm("<think>", "<think>", "</think>")
REASONING_FORMS = (
    ReasoningForm(  # gpt-oss
        "<|channel|>",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        r"<\|start\|>assistant|<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|> ?\w+)?<\|message\|>",
    ),
    ReasoningForm(  # Muse
        "<atem:invoke",
        " to=self<|message|>",
        "<|eom|><|start|>assistant",
        " to=user<|message|>",
        r"<\|start\|>assistant| ?to=(?!self<)[\w.-]+<\|message\|>",
    ),
    ReasoningForm("<channel|>", "<|channel>thought", "<channel|>"),  # Gemma 4
    ReasoningForm("[THINK]", "[THINK]", "[/THINK]"),  # Mistral
    THINK,
)


@dataclass(frozen=True, eq=False)
class CallForm:
    signs: tuple[str, ...]
    """Any one shows that a model has this form."""
    field: dict[str, Any]
    opening: str
    calls: tuple[str, ...]
    """The spellings of one call. edgekit writes the first."""
    closing: str = ""
    notation: Notation = JSON
    listing: tuple[str, str, str] | None = None
    """If one opening serves several calls: what goes before, between and after them."""
    trigger: str = ""
    """A pattern for the text from which a call is certain. The default is the opening."""

    def write(self, calls: list[ToolCall]) -> str:
        arguments = self.notation.write_arguments
        written = [fill(self.calls[0], name=x.name, id=x.id, arguments=arguments(x.arguments)) for x in calls]
        if self.listing:
            before, between, after = map(fill, self.listing)
            written = [before + between.join(written) + after]
        return "".join(fill(self.opening) + each + fill(self.closing) for each in written)


def _named(opener: str, content: str = "json", closer: str | None = None, **content_args: Any) -> dict[str, Any]:
    """A field whose opener holds the function's name, and whose body holds the arguments."""
    field = {"open_pattern": opener, "content": content, "content_args": content_args}
    field["transform"] = {"name": "{name}", "arguments": "{content}"}
    return field | ({"close_pattern": closer} if closer else {})


def _json_list(opening: str, closing: str = "") -> CallForm:
    field = {"open": opening, "content": "json"} | ({"close": closing} if closing else {})
    return CallForm((opening,), field, f"{opening}~", (_OBJECT,), closing and f"~{closing}", listing=_LIST)


_OBJECT = '{~"name": "$name", ~"arguments": $arguments~}'
_LLAMA_CALLS = (_OBJECT.replace('"arguments"', '"parameters"'), _OBJECT)
_LLAMA_START = r'\{\s*"name": ?"[^"]+",\s*"parameters"'
_LIST = ("[~", ", ~", "~]")
_MUSE_CALL = '<atem:function_calls>\n<atem:invoke name="$name">\n$arguments</atem:invoke>\n</atem:function_calls>'

HERMES = CallForm(  # also Qwen up to 3, Granite 4 and SmolLM3
    ("<tool_call>",),
    {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
    "<tool_call>~",
    (_OBJECT,),
    "~</tool_call>",
)
BARE = CallForm(
    (), {"open_pattern": r'(?=(?:\[\s*)?\{\s*"(?:name|type|arguments|parameters)")', "content": "json"}, "", (_OBJECT,)
)
"""JSON with no marker, which any model can write. It is a call only if it is the whole content."""
CALL_FORMS = (
    CallForm(  # gpt-oss
        ("<|channel|>",),
        _named(
            r"(?:<\|channel\|>\w+|\A|(?<=>assistant)) ?to=functions\.(?P<name>[^\s<]+).{0,80}?<\|message\|>",
            closer=r"<\|call\|>",
        ),
        "",
        (
            " to=functions.$name<|channel|>commentary json<|message|>$arguments",
            "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
            "<|channel|>commentary to=functions.$name json<|message|>$arguments",
            "<|channel|>commentary to=functions.$name<|message|>$arguments",
        ),
        "<|call|>",
        trigger=r"(?:<\|channel\|>commentary )?to=functions\.",
    ),
    CallForm(  # Muse
        ("<atem:invoke",),
        _named(
            r'<atem:function_calls>\s*<atem:invoke ?name="(?P<name>[^"]+)">',
            "xml-inline",
            "</atem:function_calls>",
            tag_pattern=r'<atem:parameter ?name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>',
        ),
        "",
        (f" to=$name<|message|>{_MUSE_CALL}", _MUSE_CALL),
        notation=tags('<atem:parameter name="$key">$value</atem:parameter>\n'),
        trigger="<atem:function_calls>",
    ),
    CallForm(  # Gemma 4
        ("<|tool_call>",),
        _named(
            r"<\|tool_call>call:(?P<name>[^{\n]+)(?=\{)",
            closer=r"<tool_call\|>",
            unquoted_keys=True,
            string_delims=[['<|"|>', '<|"|>']],
        ),
        "<|tool_call>",
        ("call:$name$arguments",),
        "<tool_call|>",
        GEMMA,
    ),
    CallForm(  # Qwen3.5, LFM3 and Nemotron 3
        ("<parameter=",),
        _named(
            r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            "xml-inline",
            r"</function>\s*</tool_call>",
            tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))",
        ),
        "<tool_call>\n",
        ("<function=$name>\n$arguments</function>",),
        "\n</tool_call>",
        tags("<parameter=$key>\n$value\n</parameter>\n"),
    ),
    CallForm(  # LFM2
        ("<|tool_call_start|>", "<|tool_list_start|>", "List of tools: ["),
        {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "python-call-list"},
        "<|tool_call_start|>~",
        ("$name$arguments",),
        "~<|tool_call_end|>",
        PYTHON,
        _LIST,
    ),
    CallForm(  # Mistral, from Small 3.2
        ("[ARGS]",),
        _named(r"\[TOOL_CALLS\](?P<name>[^\[\n]+)(?:\[CALL_ID\]\w*)?\[ARGS\]", closer=r"(?=\[TOOL_CALLS\])"),
        "[TOOL_CALLS]",
        ("$name[ARGS]$arguments", "$name[CALL_ID]$id[ARGS]$arguments"),
    ),
    _json_list("[TOOL_CALLS]"),  # Mistral, up to Small 3.1
    _json_list("<|tool_call|>"),  # Granite 3
    _json_list("<TOOLCALL>", "</TOOLCALL>"),  # Nemotron Nano 2
    HERMES,
    CallForm(  # Llama 3
        ('"parameters": dictionary of argument',),
        {"open_pattern": f"(?:; ?)?(?={_LLAMA_START})", "content": "json"},
        "",
        (*_LLAMA_CALLS, f"; {_LLAMA_CALLS[0]}"),
        trigger=f"(?:; ?)?{_LLAMA_START}",
    ),
    CallForm(  # Llama 3, where it has a code interpreter
        ("<|python_tag|>",),
        {"open": "<|python_tag|>", "content": "json"},
        "<|python_tag|>~",
        _LLAMA_CALLS,
        listing=("", "; ", ""),
    ),
)
