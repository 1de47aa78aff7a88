"""Exact-match accuracy, which shows lost knowledge that perplexity hides."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

from edgekit.errors import InputError
from edgekit.exporters.progress import Advance
from edgekit.prompt_files import Question, read_questions
from edgekit.runtimes.decoding.result import Result
from edgekit.runtimes.text.answer_format import AnswerFormat
from edgekit.runtimes.text.answer_parser import AnswerParser
from edgekit.runtimes.text.call_reader import CallReader
from edgekit.runtimes.text.tools import ToolCall, Tools

_REPLY_TOKENS = 512
"""Beyond those that the expected reply could need."""
_FINAL_MARK = "####"
"""What precedes the answer at the end of a worked solution in GSM8K, and so in Spec-Bench."""
_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_NUMBER = re.compile(rf"((?<![\w)])[-\N{{MINUS SIGN}}])?\$?({_DECIMAL})(?:/([1-9]\d*))?")


@dataclass(frozen=True)
class Accuracy:
    share: float
    standard_error: float
    questions: int
    missed: list[str]
    misses: list[dict[str, str]]
    """For each of those, its `question`, what was `expected`, and the `reply`."""


def read_answered(path: Path, system: str | None = None) -> list[Question]:
    """The questions that have an exact answer."""
    questions = [question for question in read_questions(path, system) if _short_answer(question) or question.reply]
    if not questions:
        raise InputError(
            f'No question in {path} has an exact answer. End each chat with its reply, or give each an "answer", '
            f'or a "reference" that ends with "{_FINAL_MARK} 42".'
        )
    return questions


def has_whole_replies(questions: list[Question]) -> bool:
    return any(question.reply and not _short_answer(question) for question in questions)


def is_right(question: Question, content: str, calls: Sequence[ToolCall] = ()) -> bool:
    """A short answer is compared loosely, and a chat's reply exactly, since a command may turn on a sign."""
    if expected := _short_answer(question):
        if _NUMBER.fullmatch(expected):
            return _last_number(content) == _last_number(expected)
        return _words(content) == _words(expected)
    expected, expected_calls = _whole_reply(question)
    if calls or expected_calls:
        return Counter(map(_canonical_call, calls)) == Counter(map(_canonical_call, expected_calls))
    try:
        return _canonical(expected) == _canonical(content)
    except (ValueError, RecursionError):
        return _lines(content) == _lines(expected)


def measure_accuracy(questions: list[Question], ask: Callable[[Question, int], Result], advance: Advance) -> Accuracy:
    """`ask` is given the most tokens that the reply may have."""
    misses = []
    for question in questions:
        expected = _short_answer(question) or _shown(*_whole_reply(question))
        result = ask(question, _REPLY_TOKENS + len(expected.encode(errors="replace")) * (not _short_answer(question)))
        if not is_right(question, result.content, result.tool_calls):
            reply = _shown(result.content, result.tool_calls)
            misses.append({"question": question.text, "expected": expected, "reply": reply})
        advance(1)
    count, missed = len(questions), [miss["question"] for miss in misses]
    smoothed = (len(missed) + 1) / (count + 2)  # Laplace smoothing, or 0% and 100% would have no error
    error = math.sqrt(smoothed * (1 - smoothed) / count)
    return Accuracy((count - len(missed)) / count, error, count, missed, misses)


def _short_answer(question: Question) -> str:
    worked = question.reference or (question.reply or {}).get("content", "")
    _, mark, final = worked.rpartition(_FINAL_MARK)
    # In a reply the mark may be Markdown's, so only a number counts there.
    is_final = mark and (not question.reply or _NUMBER.fullmatch(final.strip()))
    return str(question.answer or (final if is_final else "")).strip()


def _whole_reply(question: Question) -> tuple[str, list[ToolCall]]:
    """The content without any reasoning, and the calls, which a data set may also have written into it."""
    reply = question.reply or {}
    calls = [ToolCall(**call["function"]) for call in reply.get("tool_calls", ())]
    schemas = Tools(question.tools, "auto").callable
    parser = AnswerParser(AnswerFormat("", ()).regions(bool(schemas)), CallReader(schemas), {})
    parts = [*parser.push(reply.get("content", "")), *parser.finish(is_whole=True)]
    return "".join(part.content for part in parts), calls + [part.tool_call for part in parts if part.tool_call]


def _shown(content: str, calls: Sequence[ToolCall]) -> str:
    written = (f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in calls)
    return "\n".join(filter(None, [content.strip(), *written]))


def _canonical(text: str) -> str:
    """JSON with its keys sorted and its numbers as floats. Comparing the values would take true for 1."""
    return json.dumps(json.loads(text, parse_int=_as_number), sort_keys=True)


def _as_number(digits: str) -> float | int:
    return float(digits) if len(digits) < 16 else int(digits)


def _canonical_call(call: ToolCall) -> str:
    return _canonical(json.dumps([call.name, call.arguments]))


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]


def _last_number(text: str) -> Fraction | None:
    if not (numbers := _NUMBER.findall(text)):
        return None
    sign, digits, divisor = numbers[-1]
    return Fraction(Decimal(digits.replace(",", ""))) / Fraction(Decimal(divisor or 1)) * (-1 if sign else 1)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+[+#]*", text.casefold()) or [text.strip()]
