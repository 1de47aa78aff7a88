"""Tokens a round with a head on its own prompts: in a running program, in `bench`, and as `plan` assumes.

The running program is one loaded model that answers all the held-out chats in turn.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import edgekit
from edgekit.cli.tables import print_table
from edgekit.prompt_files import read_questions
from edgekit.runtimes.sampling.params import GREEDY


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", help="without the head")
    parser.add_argument("head")
    parser.add_argument("prompts", type=Path, help="for the export's trial")
    parser.add_argument("held_out", type=Path)
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder = edgekit.export(arguments.bundle, scratch, draft=arguments.head, prompts=arguments.prompts)
        running = _running(folder, arguments.held_out)
        bench = _report("bench", folder, "--prompts", arguments.held_out)["overall"]
        plan = _report("plan", folder)
    figures = {
        "a running program": running,
        "bench, having learnt": bench["learnt"]["tokens_per_round"],
        "bench, from the exported state": bench["speculative"]["tokens_per_round"],
        "plan": plan["configurations"][plan["recommended"]]["predicted_tokens_per_round"],
    }
    rows = [[name, f"{value:.2f}", f"{value / running - 1:+.0%}"] for name, value in figures.items()]
    print_table(["", "tokens a round", "difference"], rows)
    print(f"Speed-up in bench: {bench['speed_up']:.2f}, and {bench['learnt']['speed_up']:.2f} having learnt.")


def _running(folder: Path, chats: Path) -> float:
    requests = [question.as_request(max_tokens=128, **GREEDY) for question in read_questions(chats)]
    with edgekit.load(folder) as model:
        answers = [model.generate(prompt, **options).stats for prompt, options in requests]
    return 1 + sum(each.accepted_tokens for each in answers) / sum(each.rounds for each in answers)


def _report(*arguments: object) -> Any:
    return json.loads(subprocess.check_output([sys.executable, "-m", "edgekit", *map(str, arguments), "--json"]))


if __name__ == "__main__":
    main()
