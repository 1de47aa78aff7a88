"""Greedy speculative decoding with an EAGLE-3 head, on a bundle's tensorrt/ graphs and without edgekit.

    edgekit export MODEL -o bundle --format tensorrt --draft HEAD
    python examples/standalone.py bundle "A PROMPT, WITH THE CHAT TEMPLATE APPLIED" [MAX_TOKENS]

It takes models whose layers all attend to the whole text. docs/tensorrt.md describes every input and output.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

DEPTH = 3  # guesses in a round
MAX_ROWS = 256  # the most that a TensorRT engine takes in one run
MASKED = -30000.0
Array = np.ndarray[Any, Any]


class Graph:
    def __init__(self, path: Path, caches: dict[str, Array]) -> None:
        """Graphs that name the same cache share it, as the head's two do."""
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        if not (facts := json.loads(self.session.get_modelmeta().custom_metadata_map.get("edgekit.graph", "{}"))):
            sys.exit(f"{path} does not describe itself. Rewrite it: edgekit export OLD -o NEW --format tensorrt")
        self.embedding = np.load(path.with_name(facts["tables"]["embedded"]), mmap_mode="r")
        self.dtype = self.embedding.dtype  # also that of the caches and the masks
        self.shapes = {port.name: port.shape for port in self.session.get_inputs()}
        names = facts["new_rows"]["rows.new.0"]
        self.caches = {name: caches.setdefault(name, np.zeros(self.shapes[name], self.dtype)) for name in names}
        self.slots = self.shapes[names[0]][2]

    def run(self, tokens: list[int], start: int, states: Array | None = None, last: int = 1) -> tuple[list[int], Array]:
        """Runs rows from position `start`. Gives the best token after each of the `last` rows, and all rows' states."""
        rows = np.arange(len(tokens))
        # Slots from `start` on are hidden and then overwritten, so wrong guesses need no undoing.
        sees_cached = np.tile(np.arange(start + 1) < start, (len(rows), 1))  # one more, as a mask cannot be empty
        inputs = {
            "embedded": self.embedding[tokens].astype(np.float32),
            "positions": start + rows,
            "selected": rows[-last:],
            "mask": np.where(sees_cached, 0, MASKED).astype(self.dtype)[None, None],
            "mask.new": np.where(rows <= rows[:, None], 0, MASKED).astype(self.dtype)[None, None],
        }
        if states is not None:
            inputs["states"] = states[:, : self.shapes["states"][1]]  # further columns are for other drafters
        best, new_states, new_rows = self.session.run(["best", "states.new", "rows.new.0"], inputs | self.caches)
        head = 0
        for cache in self.caches.values():  # each is [1, heads, slots, head size]
            cache[:, :, start : start + len(rows)] = new_rows[:, head : head + cache.shape[1]]
            head += cache.shape[1]
        return best[:, 0].tolist(), new_states


def speculate(folder: Path, prompt: list[int]) -> Iterator[list[int]]:
    """Yields each round's new tokens, until the cache is full."""
    caches: dict[str, Array] = {}
    target, first, deeper = (Graph(folder / f"{x}.onnx", caches) for x in ("target", "eagle3.first", "eagle3.next"))
    if not 0 < len(prompt) <= target.slots - DEPTH:
        sys.exit(f"The prompt must have from 1 to {target.slots - DEPTH} tokens.")
    text, done = list(prompt), 0  # both caches hold `done` positions

    # The head runs one token ahead: its row at position p takes the target's states of p, and token p + 1.
    while len(text) - done > MAX_ROWS:
        _, states = target.run(text[done : done + MAX_ROWS], done)
        first.run(text[done + 1 : done + 1 + MAX_ROWS], done, states)
        done += MAX_ROWS

    guesses: list[int] = []
    while True:
        # Verify: one run gives the target's own choice after the text, and after each guess.
        choices, states = target.run(text[done:] + guesses, done, last=1 + len(guesses))
        accepted = 0
        while accepted < len(guesses) and guesses[accepted] == choices[accepted]:
            accepted += 1
        text += choices[: accepted + 1]
        yield choices[: accepted + 1]
        if len(text) + DEPTH > target.slots:
            return

        # Draft: the head takes in the rows that were kept, and then goes on from its own states and guesses.
        kept = len(text) - 1 - done
        guesses, states = first.run(text[done + 1 :], done, states[:kept])
        done += kept
        for position in range(done, done + DEPTH - 1):
            guess, states = deeper.run(guesses[-1:], position, states[-1:])
            guesses += guess


def main(bundle: Path, prompt: str, max_tokens: int) -> None:
    if not (bundle / "tensorrt" / "eagle3.first.onnx").exists():
        sys.exit(f"{bundle} needs an EAGLE-3 head and tensorrt/ graphs. Export it with --draft HEAD --format tensorrt.")
    tokenizer = Tokenizer.from_file(str(bundle / "tokenizer.json"))
    stop_tokens = json.loads((bundle / "edgekit.json").read_bytes())["stop_tokens"]
    answer: list[int] = []
    rounds = 0
    for tokens in speculate(bundle / "tensorrt", tokenizer.encode(prompt, add_special_tokens=False).ids):
        answer, rounds = (answer + tokens)[:max_tokens], rounds + 1
        if stops := [place for place, token in enumerate(answer) if token in stop_tokens]:
            del answer[stops[0] :]
        if stops or len(answer) == max_tokens:
            break
    print(tokenizer.decode(answer))
    print(f"{len(answer)} tokens in {rounds} rounds", file=sys.stderr)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]) if len(sys.argv) > 3 else 256)
