import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from edgekit import api
from edgekit.bench import BUILT_IN, check_usable, first_of_each_category, run_pairs, summarise
from edgekit.cli import options
from edgekit.cli.tables import print_rows
from edgekit.energy_meter import open_sensor
from edgekit.model import Model
from edgekit.progress import progress_bar
from edgekit.prompt_files import read_questions
from edgekit.runtimes.option_checks import format_size
from edgekit.runtimes.options import GenerationOptions
from edgekit.runtimes.session import Session


def bench(
    model: options.ModelName,
    prompts: Annotated[Path | None, Option(help="JSON, JSON Lines, CSV or text. Default: built-in prompts.")] = None,
    system: options.System = None,
    per_category: Annotated[int, Option(min=1, help="Use each category's first prompts, up to this many.")] = 6,
    runs: Annotated[int, Option(min=1, help="Report the median of this many.")] = 3,
    max_tokens: Annotated[int, Option(min=2, help="For each answer.")] = 128,
    temperature: Annotated[float, Option(help="0 is greedy. The model's own sampling settings do not apply.")] = 0.0,
    *,
    generation: Annotated[GenerationOptions, options.Flags(("raw", "template_args", "draft"))],
    hardware: options.Hardware,
    as_json: options.Json = False,
) -> None:
    """Time plain against speculative decoding, by category."""
    options.check_system(system, generation["raw"])
    listed = read_questions(prompts) if prompts else BUILT_IN
    questions = [question.with_system(system) for question in first_of_each_category(listed, per_category)]
    session = Session(api.find_bundle(model), **hardware)
    settings: dict[str, Any] = {**generation, "max_tokens": max_tokens, "temperature": temperature, "seed": 0}
    with Model(session) as loaded, open_sensor(loaded.backend, hardware["gpu"]) as sensor:
        check_usable(loaded, questions, **settings)
        with progress_bar("Timing", runs * len(questions)) as advance:
            pairs = run_pairs(loaded, questions, runs, advance, sensor, **settings)
    categories = dict.fromkeys(question.category for question in questions)
    profile = session.profile
    report = {
        **{name: getattr(profile, name) for name in ("device", "backend", "kernels", "threads")},
        "runs": runs,
        "categories": {name: summarise([pair for pair in pairs if pair.category == name]) for name in categories},
        "overall": summarise(pairs),
        "bandwidth_gigabytes_per_second": profile.bytes_per_second / 1e9,
    }
    if sensor:
        report["energy_sensor"] = sensor.name
    if as_json:
        print(json.dumps(report))
    else:
        _print_report(report)


def _print_report(report: dict[str, Any]) -> None:
    print("{device}: {backend} backend ({kernels}), {threads} threads, median of {runs} runs\n".format(**report))
    print_rows([_cells(*row) for row in [*report["categories"].items(), ("overall", report["overall"])]])
    print(
        f"\nMemory reads at up to {report['bandwidth_gigabytes_per_second']:.1f} GB/s. "
        f"Python's share of a round: {report['overall']['speculative']['host_seconds_per_round'] * 1e3:.2f} ms."
    )
    joules = [report["overall"][kind].get("joules_per_token") for kind in ("plain", "speculative")]
    if all(joules):
        print("Joules a token, by {}: {:.3g} plain, {:.3g} speculative.".format(report["energy_sensor"], *joules))


def _cells(name: str, summary: dict[str, Any]) -> dict[str, str]:
    plain, speculative = summary["plain"], summary["speculative"]
    return {
        "": name,
        "plain\ntok/s": f"{plain['tokens_per_second']:.1f}",
        "spec.\ntok/s": f"{speculative['tokens_per_second']:.1f}",
        "speed-up\n(range)": "{:.2f} ({:.2f}-{:.2f})".format(summary["speed_up"], *summary["speed_up_range"]),
        "tokens\n/round": f"{speculative['tokens_per_round']:.2f}",
        "first\ntoken": f"{speculative['time_to_first_token']:.2f} s",
        "plain\nGB/s": f"{plain['gigabytes_per_second']:.1f}",
        "peak\nmemory": format_size(summary["peak_memory_bytes"]),
        "same\ntext": "yes" if summary["identical"] else "NO",
    }
