"""A report as one HTML file, with no script and nothing to fetch."""

import math
from dataclasses import dataclass
from importlib import resources

import jinja2

from edgekit.evaluation.report import Report
from edgekit.evaluation.table import method_notes, tabulate, verdict
from edgekit.profiles.atomic_files import UserFile

PAGE_FILE = UserFile(
    "a page that `edgekit eval` wrote",
    rb'\s*<!doctype html>\n<html lang="en">\n.{,200}<title>Variants of [^<]*</title>\n<style>\n  :root ',
)
_MOST_INTERVALS = 5


@dataclass(frozen=True)
class Axis:
    """A plot's axis, which runs from zero up to a round number."""

    title: str
    values: list[float]
    errors: list[float] | None = None

    @property
    def ticks(self) -> list[float]:
        errors = self.errors or [0.0] * len(self.values)
        highest = max(value + error for value, error in zip(self.values, errors, strict=True)) * 1.03 or 1.0
        power = 10.0 ** math.floor(math.log10(highest / _MOST_INTERVALS))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * _MOST_INTERVALS >= highest)
        return [step * index for index in range(math.ceil(highest / step) + 1)]

    def share(self, value: float) -> float:
        return max(0.0, value / self.ticks[-1])


def render_page(report: Report) -> str:
    bundles = report["bundles"]
    costs = [
        Axis("Size, MB", [bundle["bytes"] / 1e6 for bundle in bundles]),
        Axis("Tokens a second", [bundle["speed"]["speculative"]["tokens_per_second"] for bundle in bundles]),
    ]
    errors = [bundle["kl_standard_error"] or 0.0 for bundle in bundles]
    qualities = [Axis("KL divergence (lower is better)", [bundle["kl_divergence"] for bundle in bundles], errors)]
    if accuracies := [bundle["exact_match"] for bundle in bundles if bundle["exact_match"]]:
        shares, errors = ([100 * each[key] for each in accuracies] for key in ("share", "standard_error"))
        qualities.append(Axis("Exact match, % (higher is better)", shares, errors))
    headings, rows = tabulate(report)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string((resources.files(__package__) / "page.html").read_text(encoding="utf-8"))
    plots = [(cost, quality) for quality in qualities for cost in costs]
    texts = {"method": method_notes(report), "verdict": verdict(report)}
    return template.render(report=report, headings=headings, rows=rows, plots=plots, **texts)
