"""Builds a grammar in llguidance's Lark, from spellings that may hold a model's marker tokens."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from llguidance import LLMatcher, LLTokenizer

from edgekit.runtimes.text.notations import SLOT


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class LarkBuilder:
    def __init__(self, markers: Mapping[str, int], most_indent: int = 0) -> None:
        """`markers` are the tokens that llguidance matches by id alone, and never by their text."""
        self._markers = markers
        self._optional = {" ": '" "?', "\n": r'"\n"?', "~": rf"/[ \n\t]{{0,{most_indent}}}/"}
        self._splits: dict[str, list[str]] = {}
        self._names: dict[object, str] = {}
        self.lines: list[str] = []

    def rule(self, key: object, body: Callable[[str], str], suffix: str = "") -> str:
        """Defines a rule once for each key. `body` is given the rule's name, and may lead back to it."""
        if key not in self._names:
            name = self._names[key] = f"rule{len(self._names)}"
            self.lines.append(f"{name}{suffix}: {body(name)}")
        return self._names[key]

    def terminal(self, body: str) -> str:
        if body not in self._names:
            name = self._names[body] = f"TEXT{len(self._names)}"
            self.lines.append(f"{name}: {body}")
        return self._names[body]

    def spell(self, spelling: str, **slots: str) -> str:
        """A sequence that matches a spelling. Adjacent texts form one terminal, since the lexer never backs up.

        A slot's value is a rule if it is the arguments or the value, and otherwise part of a terminal.
        """
        sequence, run = [], list[str]()
        for piece in [*self._split(spelling), None]:
            slot = SLOT.fullmatch(piece or "")
            if piece is None or piece in self._markers or (slot and slot[1] in ("arguments", "value")):
                sequence += [self.terminal(text)] if (text := " ".join(run).strip()) else []
                sequence += [slots[slot[1]]] if slot else [f"<[{self._markers[piece]}]>"] if piece else []
                run = []
            else:
                run.append(slots[slot[1]] if slot else self._optional.get(piece, quoted(piece)))
        return " ".join(sequence) or '""'

    def spell_exactly(self, text: str) -> str:
        pieces = self._split(text)
        return " ".join(f"<[{self._markers[x]}]>" if x in self._markers else quoted(x) for x in pieces)

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        names, lines = len(self._names), len(self.lines)
        try:
            yield
        except Exception:
            del self.lines[lines:]
            while len(self._names) > names:
                self._names.popitem()
            raise

    def matcher(self, start: str, tokenizer: LLTokenizer, forces: bool = True) -> LLMatcher:
        """Unless it `forces`, text that the grammar leaves no choice in may still come in any tokens."""
        lines = [f"%llguidance {json.dumps({'no_forcing': not forces})}", f"start: {start}", *self.lines]
        return LLMatcher(tokenizer, "\n".join(lines), log_level=0)

    def _split(self, spelling: str) -> list[str]:
        if spelling not in self._splits:
            markers = sorted((marker for marker in self._markers if marker in spelling), key=len, reverse=True)
            pattern = "|".join([*map(re.escape, markers), SLOT.pattern.replace("(", "(?:"), r"[ \n~]"])
            self._splits[spelling] = [piece for piece in re.split(f"({pattern})", spelling) if piece]
        return self._splits[spelling]
