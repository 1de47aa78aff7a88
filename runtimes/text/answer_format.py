"""How one model answers: the forms that its chat template and tokenizer show, or its own `response_template`."""

from collections.abc import Collection
from dataclasses import replace

import regex

from edgekit.runtimes.lazy import lazy_property
from edgekit.runtimes.text.answer_forms import BARE, CALL_FORMS, HERMES, REASONING_FORMS, THINK, CallForm, ReasoningForm
from edgekit.runtimes.text.answer_parser import AnswerParser
from edgekit.runtimes.text.call_reader import CallReader
from edgekit.runtimes.text.response_template import Region, ResponseTemplate
from edgekit.runtimes.text.tools import ToolCall

SAMPLE_CALL = ToolCall("name_of_function", {"an_argument": "its value"}, "sample001")
_BARE_REGION = Region("calls", BARE.field).only_first()


class AnswerFormat:
    def __init__(self, template: str, added_tokens: Collection[str], own: ResponseTemplate | None = None) -> None:
        """`template` is the chat template's source. Its signs outrank the tokenizer's, which may be inherited."""
        self._own = own
        reasoning = [form for form in REASONING_FORMS if form.sign in template]
        reasoning += [form for form in REASONING_FORMS if form.sign in added_tokens and not form.headers]
        self.reasoning = reasoning[0] if reasoning else None
        forms = [form for form in CALL_FORMS if any(sign in template for sign in form.signs)]
        self.written_form = forms[0] if forms else HERMES
        """The form in which the model is shown calls that its chat template would leave out."""
        forms += [form for form in CALL_FORMS if any(sign in added_tokens for sign in form.signs)]
        by_opening = {(x.opening.strip("~\n") or x.trigger): x for x in reversed([*forms, HERMES])}
        self.call_forms = sorted(by_opening.values(), key=[*forms, HERMES].index)
        """Those to which a call is held once it opens. The first is the model's own."""
        self._regions = own.regions if own else self._built_in_regions()
        if own:
            self._follow(own)

    def regions(self, has_tools: bool) -> list[Region]:
        regions = [*self._regions, _BARE_REGION] if has_tools else [x for x in self._regions if x.kind != "calls"]
        # A model that reasons may do so between calls. Otherwise a marker that comes after content is only mentioned.
        if self._own or (self.reasoning and (has_tools or self.reasoning.headers)):
            return regions
        return [region.only_first() if region.kind == "reasoning" else region for region in regions]

    def ends_a_call(self, stops: list[str]) -> bool:
        return any(form.closing.strip("~\n") in stops for form in self.call_forms)

    def needs(self, special_token: str) -> bool:
        """Whether the parser must see this token. A checkpoint's own patterns might match any."""
        return bool(self._own) or special_token in self._markers

    def begun_answer(self, prompt: str) -> str:
        """What the prompt holds of the answer: a template may open the reasoning, and may close it too."""
        if self._own:
            return self._own.begun_answer(prompt)
        form = self.reasoning or THINK
        _, opening, rest = prompt.rpartition(form.opening)
        return opening + rest if opening and rest.strip() in ("", form.closing) else ""

    def _built_in_regions(self) -> list[Region]:
        form = self.reasoning or THINK  # a fine-tune may have learnt to think with no sign of it
        regions = [Region("reasoning", {"open": form.opening, "close": form.closing})]
        if form.headers:  # then every channel ends as the reasoning's does
            regions += [Region("other", {"open_pattern": form.headers, "close_pattern": ""})]
        regions += [Region("content", {"close": form.closing} if form.headers else {})]
        return regions + self._call_regions()

    def _call_regions(self) -> list[Region]:
        return [Region("calls", form.field) for form in self.call_forms]

    @lazy_property
    def _markers(self) -> str:
        form = self.reasoning or THINK
        spellings = (text for x in self.call_forms for text in (x.opening, *x.calls, x.closing, *x.notation.quotes))
        return " ".join([form.opening, form.closing, form.answer_opening, *spellings])

    def _follow(self, own: ResponseTemplate) -> None:
        """Finds how to write what the checkpoint's template reads: as a known form, perhaps within other markers."""
        if not self.reasoning and any(region.kind == "reasoning" for region in own.regions):
            self.reasoning = ReasoningForm("", *own.literals("reasoning"), answer_opening=own.literals("content")[0])
        if not (parsers := {region.parser for region in own.regions if region.kind == "calls"}):
            self._regions = [*own.regions, *self._call_regions()]
            return
        forms = [form for form in (*self.call_forms, *CALL_FORMS) if form.field["content"] in parsers]
        opening, closing = own.literals("calls")
        if opening:
            forms += [replace(x, opening=f"{opening}~", closing=closing and f"~{closing}", trigger="") for x in forms]
        self.call_forms = [form for form in forms if self._reads(form)][:1]
        self.written_form = self.call_forms[0] if self.call_forms else BARE

    def _reads(self, form: CallForm) -> bool:
        parser = AnswerParser(self._regions, CallReader({SAMPLE_CALL.name: {}}), {})
        parts = [*parser.push(form.write([SAMPLE_CALL])), *parser.finish(is_whole=True)]
        return [part.tool_call for part in parts if part.tool_call] == [SAMPLE_CALL]


def is_triggered(form: CallForm, pending: str) -> bool:
    """Whether this held-back text starts a call of the form for certain."""
    return bool(regex.match(form.trigger or regex.escape(form.opening.strip("~ \n")), pending))
