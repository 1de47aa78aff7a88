"""Tiny models with each family's markers, and with a chat template that has the family's quirks."""

from dataclasses import dataclass

import edgekit
from support.checkpoints import byte_tokenizer, edit_json, save_checkpoint

END = "</s>"
_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
_CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
_FIRST_CALL = _CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
_ONE_CALL = "{% if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
_NINE = (
    "{% for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id] * (m.role == 'tool') %}"
    "{% if id | length != 9 %}{{ raise_exception('nine') }}{% endif %}{{ id }}{% endfor %}"
)
_TEXT_ARGUMENTS = "{% for c in m.tool_calls or [] %}{{ c.function.name + c.function.arguments }}{% endfor %}"
_AFTER_RESULT = "{% if m.role == 'user' and loop.previtem and loop.previtem.role == 'tool' %}{{ 1 / 0 }}{% endif %}"
_EMPTY = "{% if not (m.content or m.tool_calls) %}{{ raise_exception('empty') }}{% endif %}"
_NO_SYSTEM = "{% if m.role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
_TURNS = "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('turns') }}{% endif %}"


def template(sign="", each=_CALLS, tools=_TOOLS, opens=""):
    turns = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}" + each + "</s>{% endfor %}"
    return f"{{# {sign} #}}{tools}{turns}{{% if add_generation_prompt %}}<s>assistant:{opens}{{% endif %}}"


@dataclass
class Family:
    template: str
    special: tuple = ()
    added: tuple = ()
    response_template: dict | None = None

    def load(self, folder):
        save_checkpoint(folder, "llama3", vocab_size=288, max_position_embeddings=4096, num_hidden_layers=1)
        tokenizer = byte_tokenizer()
        tokenizer.add_special_tokens(list(self.special))
        tokenizer.add_tokens(list(self.added))
        tokenizer.save(str(folder / "tokenizer.json"))
        settings = {"chat_template": self.template, "eos_token": END, "response_template": self.response_template}
        edit_json(folder / "tokenizer_config.json", **settings)
        return edgekit.load(edgekit.export(folder, folder / "bundle", warm_seconds=0), backend="cpu", threads=1)


_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_CHANNELS = ("<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|call|>", "<|constrain|>")
OWN_TEMPLATE = {
    "start_anchor": "<s>assistant:",
    "fields": {
        "thinking": {"open": "<hmm>", "close": "</hmm>"},
        "tool_calls": {"open": "<do>", "close": "</do>", "content": "python-call-list", "repeats": True},
        "content": {"close_pattern": r"\s*</s>"},
    },
}
FAMILIES = {
    "hermes": Family(template("<tool_call> <think>"), added=_TAGS),
    "spelled": Family(template("<tool_call> <think>", each="")),
    "xml": Family(template("<tool_call><parameter= <think>", opens="<think>\n"), added=_TAGS),
    "llama": Family(template('"parameters": dictionary of argument', _ONE_CALL + _CALLS), ("<|python_tag|>",)),
    "mistral": Family(template("[TOOL_CALLS]", _NINE + _AFTER_RESULT + _EMPTY + _CALLS), ("[TOOL_CALLS]",)),
    "ministral": Family(template("[TOOL_CALLS] [ARGS] [THINK]"), ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]")),
    "granite3": Family(template("<|tool_call|>", each=""), ("<|tool_call|>",)),
    "nemotron": Family(template("<TOOLCALL>", _TEXT_ARGUMENTS)),
    "gemma4": Family(
        template("<|tool_call> <channel|>"), ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>")
    ),
    "lfm": Family(template("List of tools: [", each=""), ("<|tool_call_start|>", "<|tool_call_end|>")),
    "gpt-oss": Family(template("<|channel|>", _FIRST_CALL), _CHANNELS),
    "muse": Family(template("<atem:invoke"), ("<|message|>", "<|start|>", "<|eom|>")),
    "gemma2": Family(template(each=_NO_SYSTEM + _TURNS, tools="")),
    "own": Family(template(), ("<do>", "</do>"), response_template=OWN_TEMPLATE),
}


def play(model, *pieces, prompt="Hi", **options):
    """The result if the model were to write these texts and end. A piece in a list is spelled out by bytes.

    Fails if the request's grammar would not allow a token.
    """
    request, tokenizer = model._request(prompt, options), model._session.codec.tokenizer
    for piece in [*pieces, END]:
        texts = list(piece[0]) if isinstance(piece, list) else [piece]
        for token in (token for text in texts for token in tokenizer.encode(text).ids):
            if request.finish_reason:
                break
            if (allowed := request._answer.allowed(token)) is not None and not allowed[token]:
                raise Forbidden(tokenizer.decode([*request.tokens[request.stats.prompt_tokens :], token], False))
            request.commit(token, None)
    return request.result()


class Forbidden(Exception):
    pass
