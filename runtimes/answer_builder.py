"""Builds what reads a request's answer and binds it, from the request's options."""

from collections.abc import Mapping

from edgekit.errors import InputError
from edgekit.profiles.cache import fingerprint
from edgekit.runtimes.decoding.answer import Answer, BoundAnswer
from edgekit.runtimes.option_checks import check_choice
from edgekit.runtimes.options import GenerationOptions
from edgekit.runtimes.session import Session
from edgekit.runtimes.text.answer_format import AnswerFormat
from edgekit.runtimes.text.answer_forms import THINK
from edgekit.runtimes.text.answer_parser import AnswerParser
from edgekit.runtimes.text.call_reader import CallReader
from edgekit.runtimes.text.control_tokens import unescaped
from edgekit.runtimes.text.detokenizer import Detokenizer
from edgekit.runtimes.text.prompts import Chat, TextCodec
from edgekit.runtimes.text.stop_strings import StopStrings, checked_stops
from edgekit.runtimes.text.tools import Tools


def make_answer(
    session: Session, options: GenerationOptions, tools: Tools, tokens: list[int], chat: Chat | None
) -> Answer:
    """`tokens` are the prompt's, and `chat` is None if that is raw."""
    codec, stops, content = session.codec, checked_stops(options["stop"]), _content_format(options)
    is_bound, most_reasoning = content is not None or tools.must_be_called, options["max_reasoning_tokens"]
    if is_bound and chat and chat.continued:
        raise InputError("continue_final_message cannot go with a schema, a regex, a grammar or a forced call.")
    if most_reasoning is not None and not (chat and (codec.answer_format.reasoning or THINK).closing):
        cause = "The model's response_template has no text that ends" if chat else "A raw prompt's answer has no"
        raise InputError(f"{cause} reasoning, so max_reasoning_tokens cannot apply.")
    check_choice("parallel_tool_calls", options["parallel_tool_calls"], [True, False])
    is_single_call = tools.must_be_called or not options["parallel_tool_calls"]
    is_single_call = is_single_call or bool(tools.callable and codec.answer_format.ends_a_call(stops))

    grammars = None
    if is_bound or most_reasoning is not None or (tools.callable and session.has_grammars):
        from edgekit.runtimes.decoding.answer_grammars import AnswerGrammars  # which imports llguidance

        grammars = AnswerGrammars(session.grammar_tokenizer, codec, content, tools, is_single_call)
    detokenizer = _detokenizer(codec, stops, tokens, chat)
    return (BoundAnswer if is_bound else Answer)(
        detokenizer,
        StopStrings(stops, detokenizer.specials),
        _parser(codec.answer_format, tools, tokens, chat, detokenizer.specials) if chat else None,
        grammars,
        most_reasoning,
        most_calls=1 if is_single_call else None,
    )


def _content_format(options: GenerationOptions) -> tuple[str, object] | None:
    given = {name: options.get(name) for name in ("json_schema", "regex", "grammar") if options.get(name) is not None}
    if len(given) > 1:
        raise InputError(f"Give only one of {' and '.join(given)}.")
    return given.popitem() if given else None


def _detokenizer(codec: TextCodec, stops: list[str], tokens: list[int], chat: Chat | None) -> Detokenizer:
    specials, all_stops = codec.special_tokens, "\0".join(stops)
    preceding = [token for token in tokens if token not in specials] if not chat or chat.continued else []
    shown = {token: x for token, x in specials.items() if x in all_stops or (chat and codec.answer_format.needs(x))}
    return Detokenizer(codec.tokenizer, preceding, shown)


def _parser(
    answer_format: AnswerFormat, tools: Tools, tokens: list[int], chat: Chat, specials: Mapping[int, str]
) -> AnswerParser:
    reader = CallReader(tools.callable, fingerprint(tokens) if tools.callable else "")
    parser = AnswerParser(answer_format.regions(bool(tools.callable)), reader, specials)
    parser.resume(answer_format.begun_answer(chat.text.removesuffix(chat.continued)) + unescaped(chat.continued))
    return parser
