"""One request's answer: its tokens become parts, and what it has said so far decides which grammars bind it."""

from typing import TYPE_CHECKING

from edgekit.runtimes.text.answer_format import is_triggered
from edgekit.runtimes.text.answer_parser import AnswerParser, Part
from edgekit.runtimes.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    from edgekit.runtimes.decoding.answer_grammars import AnswerGrammars
    from edgekit.runtimes.decoding.grammar_choices import GrammarChoices


class Answer:
    """Free text, but for a call, which is held to the tools' schemas once it opens, and for a limit on reasoning."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        parser: AnswerParser | None,
        grammars: "AnswerGrammars | None" = None,
        most_reasoning: int | None = None,
        most_calls: int | None = None,
    ) -> None:
        """Without a parser, all of it is content."""
        self._detokenizer, self._parser, self._grammars = detokenizer, parser, grammars
        self._most_reasoning, self._most_calls = most_reasoning, most_calls
        self.constraint: GrammarChoices | None = None
        self.calls = self.reasoning_tokens = 0
        self._cuts, self._has_tried_call = 0, False
        self._choose_grammars()

    @property
    def has_ended(self) -> bool:
        return self._detokenizer.stops.is_found or self.calls == self._most_calls

    def push(self, token: int) -> list[Part]:
        if self.constraint:
            self.constraint.advance(token)
        parts = self._parse(self._detokenizer.push(token))
        self._choose_grammars()
        return parts

    def finish(self, is_whole: bool) -> list[Part]:
        rest, self.constraint, self._grammars = self._detokenizer.flush(), None, None
        if not self._parser:
            return self._as_content(rest)
        if self.calls == self._most_calls:
            return []
        is_whole = is_whole or self._detokenizer.stops.is_found
        return self._counted([*self._parser.push(rest), *self._parser.finish(is_whole)])

    def _parse(self, piece: str) -> list[Part]:
        if not (parser := self._parser):
            return self._as_content(piece)
        was_reasoning, constraint = parser.is_reasoning, self.constraint
        if constraint and "call" in constraint.completed:
            parts = parser.end_call(piece + self._detokenizer.stops.give_up())
        elif constraint and constraint.completed:
            parts = parser.push(piece + self._detokenizer.stops.give_up())
        else:
            parts = parser.push(piece, is_in_call=constraint is not None and "call" in constraint.names)
        self.reasoning_tokens += was_reasoning or parser.is_reasoning
        if constraint and constraint.completed:
            self.constraint = None
        return self._counted(parts)

    def _choose_grammars(self) -> None:
        if not (parser := self._parser) or not (grammars := self._grammars) or self.constraint:
            return
        if parser.is_reasoning:
            is_over = self._most_reasoning is not None and self.reasoning_tokens >= self._most_reasoning
            if is_over and self._detokenizer.is_between_characters:
                self.constraint = grammars.end_of_reasoning(then_content=self._cuts > 0)
                self._cuts += 1
        elif not (pending := parser.pending.lstrip()):
            self._has_tried_call = False
        elif not self._has_tried_call:
            for form in grammars.call_forms:
                if is_triggered(form, pending):
                    held = self._detokenizer.stops.held.translate(self._detokenizer.specials)
                    self.constraint, self._has_tried_call = grammars.begun_call(form, pending + held), True
                    break

    def _counted(self, parts: list[Part]) -> list[Part]:
        for place, part in enumerate(parts):
            if part.tool_call:
                self.calls, self._has_tried_call = self.calls + 1, False
                if self.calls == self._most_calls:
                    return parts[: place + 1]
        return parts

    def _as_content(self, piece: str) -> list[Part]:
        text = piece.translate(dict.fromkeys(self._detokenizer.specials)) if self._detokenizer.specials else piece
        return [Part(text, content=text)] if text else []


class BoundAnswer(Answer):
    """An answer whose content a grammar binds, or that must be a call. Only its reasoning is free.

    Between its parts, the grammars of all that may come next run side by side, until the tokens leave one.
    """

    _undecided, _gaps, _is_complete, _awaits_content = "", 0, False, False

    @property
    def has_ended(self) -> bool:
        return self._is_complete or super().has_ended

    def finish(self, is_whole: bool) -> list[Part]:
        if not (parser := self._parser):
            return super().finish(is_whole)
        is_reasoning, self._parser = parser.is_reasoning, None
        rest = self._detokenizer.flush()
        self.constraint = self._grammars = None
        if self.calls == self._most_calls:
            return []
        parts = self._kept(self._counted([*parser.push(rest), *parser.finish(is_whole)]))
        return parts if is_reasoning or self.calls else parts + self._as_content(self._undecided + rest)

    def _parse(self, piece: str) -> list[Part]:
        constraint, parser = self.constraint, self._parser
        names, completed = (constraint.names, constraint.completed) if constraint else ([], [])
        if not parser or names == ["content"] or ("content" in names and "reasoning" in completed):
            if constraint:  # a grammar of the user's that itself opens the reasoning is followed
                constraint.keep("content")
                completed = constraint.completed
            self._is_complete, self._parser, text = bool(completed), None, self._undecided + piece
            self._undecided = ""
            return self._as_content(text)
        if set(names) - {"content"} == {"gap"}:
            self.constraint, self._gaps = None, self._gaps + 1
            return []
        calls, parts = self.calls, self._kept(super()._parse(piece))
        self._undecided += piece if names and not parser.is_reasoning else ""
        if self.calls > calls or set(completed) & {"reasoning", "header", "closing"}:
            self._undecided, self._gaps, self._awaits_content = "", 0, "header" in completed
        elif completed:  # the content, or a call that cannot be read and so stays text
            self._is_complete = True
        return parts

    def _choose_grammars(self) -> None:
        parser, grammars = self._parser, self._grammars
        if self.constraint or not grammars or self.has_ended:
            return
        if parser and parser.is_reasoning:
            super()._choose_grammars()
        elif not parser or self._awaits_content:
            self.constraint = grammars.content_alone()
        else:
            may_pause = (self.reasoning_tokens or self.calls) and self._gaps < 2
            may_reason = not (parser.has_reasoned or self.calls or self._most_reasoning == 0)
            self.constraint = grammars.next_part(may_reason, bool(may_pause), has_called=self.calls > 0)
        self._is_complete = self.constraint is not None and self.constraint.completed == ["content"]

    @staticmethod
    def _kept(parts: list[Part]) -> list[Part]:
        return [Part("", x.reasoning, "", x.tool_call) for x in parts if x.reasoning or x.tool_call]
