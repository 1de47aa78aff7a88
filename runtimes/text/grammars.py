"""Compiles a JSON Schema, a regular expression or a grammar, with llguidance."""

import json
import re
from collections.abc import Mapping

from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark
from tokenizers import Tokenizer

from edgekit.errors import InputError
from edgekit.runtimes.text.json_schemas import JSON_STYLE, enforceable

_LONGEST_MESSAGE = 400
_MOST_CHARACTERS, _MOST_GBNF_CHARACTERS = 100_000, 20_000
"""GBNF is converted in Python, which competes with decoding for the GIL."""
_REFERENCE = r"(?:\$|\\u0024)(?:r|\\u0072)(?:e|\\u0065)(?:f|\\u0066)"  # $ref, however JSON spells it
_LIMITS = {
    "rules and references": (500, re.compile(rf"{_REFERENCE}|^[ \t?!]*[\w-][^\n:]*:", re.MULTILINE)),
    "keys, groups, classes, choices and repeats": (3000, re.compile(r'[{(\[|?*+]|"\s*:|\\[dpswDPSW]')),
    "items in lists": (10_000, re.compile(",")),
    "patterns for keys": (100, re.compile(r'(?:"[^"^]*\^[^"]*|\$)"\s*:')),
}
"""llguidance recurses through rules, and its time is superlinear in the rest. Each search here takes linear time."""
_MOST_CASELESS_CLASSES = 100
"""Folding the case of one wide class takes milliseconds."""
_CASELESS = re.compile(r"\(\?[a-zA-Z]{0,6}i|/[msxul]{0,5}i[msxul]{0,5}(?![\w/\"])")
_CLASS = re.compile(r'(?<!": )\[|\\[pP]')  # not a JSON key's list
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_ONE_OF = re.compile(r"oneOf constraints are not supported.*")
_ONE_OF_REMEDY = (
    "a value might match two branches of a oneOf. Write anyOf instead, "
    "or make each branch an object that requires the same property, with a const of its own."
)
_STAND_IN_EOS = "<|end of the grammar|>"


def grammar_tokenizer(tokenizer: Tokenizer, vocabulary: int, stop_tokens: list[int]) -> LLTokenizer:
    """The tokenizer in llguidance's form. That needs an EOS token, so a model without one gets one with no text."""
    if not (ends := [token for token in stop_tokens if tokenizer.id_to_token(token) is not None]):
        tokenizer = Tokenizer.from_str(tokenizer.to_str())
        tokenizer.add_special_tokens([_STAND_IN_EOS])
        ends = tokenizer.encode(_STAND_IN_EOS, add_special_tokens=False).ids[-1:]
    try:
        return LLTokenizer(tokenizer.to_str(), n_vocab=max(vocabulary, tokenizer.get_vocab_size()), eos_token=ends)
    except ValueError as error:
        raise InputError(f"This model's tokenizer cannot be used for structured output: {error}") from error


def compile_grammar(kind: str, source: object, tokenizer: LLTokenizer) -> LLMatcher:
    """A matcher for constrained decoding. `kind` is the option: json_schema, regex, or one that gives a grammar."""
    try:
        matcher = LLMatcher(tokenizer, _definition(kind, source), log_level=0)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"The {kind} cannot be used: {_brief(str(error))}") from error
    check_matcher(matcher, f"The {kind} cannot be used")
    if warnings := matcher.get_grammar_warnings():  # of rules that it would not enforce
        raise InputError(f"The {kind} cannot be enforced: {_brief(warnings[0])}")
    return matcher


def check_matcher(matcher: LLMatcher, failure: str) -> None:
    if matcher.is_error():
        raise InputError(f"{failure}: {_brief(matcher.get_error())}")


def _definition(kind: str, source: object) -> str:
    if kind != "json_schema":
        if not isinstance(source, str):
            raise TypeError(f"it must be a string, not {type(source).__name__}")
        _check_size(source)
        if kind == "regex":
            return LLMatcher.grammar_from_regex(source)
        # Not llguidance's `grammar_from`, whose test for Lark is quadratic in blank lines.
        return LLMatcher.grammar_from_lark(_from_gbnf(source) if _GBNF_RULE.search(source) else source)
    schema = json.loads(source) if isinstance(source, str) else source
    if not isinstance(schema, Mapping):
        raise TypeError(f"it must be a JSON object, not {type(schema).__name__}")
    _check_size(json.dumps(dict(schema), allow_nan=False))
    _check_size(text := json.dumps(enforceable(schema)))  # it may have grown
    return LLMatcher.grammar_from_json_schema(text, defaults=JSON_STYLE)


def _from_gbnf(source: str) -> str:
    if len(source) > _MOST_GBNF_CHARACTERS:
        raise ValueError(f"it has more than {_MOST_GBNF_CHARACTERS} characters of GBNF. Write it in Lark")
    try:
        return gbnf_to_lark(source)
    except Exception as error:  # it raises plain Exception
        raise ValueError(f"it is not valid GBNF: {error}") from error


def _check_size(source: str) -> None:
    if len(source) > _MOST_CHARACTERS:
        raise ValueError(f"it has more than {_MOST_CHARACTERS} characters")
    for things, (most, pattern) in _LIMITS.items():
        if len(pattern.findall(source)) > most:
            raise ValueError(f"it has more than {most} {things}")
    if _CASELESS.search(source) and len(_CLASS.findall(source)) > _MOST_CASELESS_CLASSES:
        raise ValueError(f"it has more than {_MOST_CASELESS_CLASSES} classes of characters, and ignores case")


def _brief(message: str) -> str:
    """An llguidance error, without the parser state and the whole grammar that it appends."""
    message = message.replace("NoExtensionBias", "it matches no text that the model can write")
    message = _ONE_OF.sub(_ONE_OF_REMEDY, message)
    return message.partition("<state>")[0].partition("<backtrace>")[0].strip()[:_LONGEST_MESSAGE]
