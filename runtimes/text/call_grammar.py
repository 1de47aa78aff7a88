"""The grammar of a call: a family's form, round a tool's name and its arguments."""

from collections.abc import Mapping

from llguidance import LLMatcher, LLTokenizer

from edgekit.errors import InputError
from edgekit.runtimes.text.answer_forms import CallForm
from edgekit.runtimes.text.argument_grammar import ArgumentRules
from edgekit.runtimes.text.call_reader import MALFORMED
from edgekit.runtimes.text.grammars import check_matcher
from edgekit.runtimes.text.lark_builder import LarkBuilder, quoted
from edgekit.runtimes.text.tools import Tools

_MOST_LINES = 20_000


def compile_calls(
    form: CallForm, tools: Tools, is_single: bool, tokenizer: LLTokenizer, markers: Mapping[str, int]
) -> LLMatcher:
    """A matcher for one opening of the form. Only for a forced call is a keyword that it cannot enforce an error."""
    is_forced = tools.must_be_called
    builder = LarkBuilder(markers, most_indent=1 if is_forced else 16)  # a model that is forced would rather pad
    calls, leaves = [], dict[str, InputError | None]()
    for name, schema in tools.callable.items():
        try:
            if len(builder.lines) > _MOST_LINES:
                raise ValueError("The tools are too large together.")
            with builder.undone_on_error():
                arguments = ArgumentRules(builder, schema, is_forced, tokenizer, leaves).in_notation(form.notation)
        except MALFORMED as error:
            if is_forced:
                raise InputError(f"The parameters of the tool {name} cannot be enforced. {error}") from error
            arguments = ArgumentRules(builder, {"type": "object"}, False, tokenizer, leaves).in_notation(form.notation)
        slots = {"name": quoted(form.notation.write_key(name)), "id": "/[a-zA-Z0-9]{9}/", "arguments": arguments}
        calls += [builder.spell(spelling, **slots) for spelling in form.calls]
    body = builder.rule("call", lambda _: " | ".join(calls))
    if form.listing:
        first, between, last = map(builder.spell, form.listing)
        body = f"{first} {body} {'' if is_single else f'({between} {body})*'} {last}"
    start = f"{builder.spell(form.opening)} {body} {builder.spell(form.closing)}"
    # Without forcing, a call that is right keeps the very tokens that the model chose.
    matcher = builder.matcher(start, tokenizer, forces=is_forced)
    check_matcher(matcher, "The tools cannot be enforced")
    return matcher
