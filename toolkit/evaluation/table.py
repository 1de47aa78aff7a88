"""A report as text, for the terminal and the page alike."""

from typing import Any

from edgekit.evaluation.report import Report
from edgekit.runtimes.option_checks import format_size

_LONGEST_QUOTE = 300


def tabulate(report: Report) -> tuple[list[str], list[list[str]]]:
    """Headings, and a row for each bundle."""
    rows = [_cells(bundle) for bundle in report["bundles"]]
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    return headings, [[row.get(heading, "") for heading in headings] for row in rows]


def tabulate_rules(report: Report) -> tuple[list[str], list[list[str]]]:
    """A row for each bundle and acceptance rule."""
    cells = {
        "exact\nmatch": "{share:.0%} ± {standard_error:.0%}",
        "tok/s": "{tokens_per_second:.1f}",
        "tokens\n/round": "{tokens_per_round:.2f}",
        "seconds\n/answer": "{seconds_per_answer:.2f}",
        "tokens\nchanged": "{inexact_share:.1%}",
    }
    return ["", "--accept", *cells], [
        [bundle["name"], rule, *(cell.format(**figures) for cell in cells.values())]
        for bundle in report["bundles"]
        for rule, figures in bundle["accept"].items()
    ]


def method_notes(report: Report) -> list[str]:
    source = report["source"]
    setups = dict.fromkeys("{device}, {backend} backend, {threads} threads".format(**row) for row in report["bundles"])
    of_chats = f", with the assistant's turns of {report['scored_chats']} chats" * bool(report["scored_chats"])
    return [
        f"Quality is on {report['scored_tokens']:,} tokens{of_chats}, against {source['name']} in fp32, "
        f"whose perplexity is {source['perplexity']:.2f}. ± is one standard error.",
        f"Speed is the median of {report['runs']} runs of {len(report['prompts'])} prompts, on {'; '.join(setups)}.",
    ]


def verdict(report: Report) -> str:
    choice = report["choice"]
    if choice["bundle"] and not choice["is_good_enough"]:
        return f"Try {choice['bundle']} on your own task before you ship it: {choice['reason']}."
    return f"Ship {choice['bundle'] or 'none'}: {choice['reason']}."


def miss_lines(report: Report) -> list[str]:
    """Each miss with both replies, quoted so that a model's text cannot steer the terminal."""
    lines = []
    for bundle in report["bundles"]:
        for miss in (bundle["exact_match"] or {}).get("misses", ()):
            question, expected, reply = (_quoted(miss[key]) for key in ("question", "expected", "reply"))
            lines += [f"{bundle['name']} missed {question}", f"  expected {expected}", f"  got      {reply}"]
    return lines


def _quoted(text: str) -> str:
    return repr(text[:_LONGEST_QUOTE]) + "..." * (len(text) > _LONGEST_QUOTE)


def _cells(bundle: dict[str, Any]) -> dict[str, str]:
    speed, error = bundle["speed"], bundle["kl_standard_error"]
    cells = {
        "": bundle["name"],
        "size": format_size(bundle["bytes"]),
        "KL\ndivergence": f"{bundle['kl_divergence']:.4f}" + ("" if error is None else f" ± {error:.4f}"),
        "same top\ntoken": f"{bundle['top_1_agreement']:.1%}",
        "perplexity": f"{bundle['perplexity']:.2f}",
    }
    if seen := bundle.get("pictures"):
        spread = "" if seen["kl_standard_error"] is None else f" ± {seen['kl_standard_error']:.4f}"
        cells[f"KL about\n{seen['count']} pictures"] = f"{seen['kl_divergence']:.4f}{spread}"
    if accuracy := bundle["exact_match"]:
        cells[f"exact match\nof {accuracy['questions']}"] = "{share:.0%} ± {standard_error:.0%}".format(**accuracy)
    for task, metrics in bundle["tasks"].items():
        cells |= {f"{task}\n{metric}": f"{value:.3f}" for metric, value in metrics.items() if "_stderr" not in metric}
    return cells | {
        "plain\ntok/s": f"{speed['plain']['tokens_per_second']:.1f}",
        "spec.\ntok/s": f"{speed['speculative']['tokens_per_second']:.1f}",
        "seconds\n/answer": f"{speed['seconds_per_answer']:.2f}",
        "tokens\n/round": f"{speed['speculative']['tokens_per_round']:.2f}",
        "drafts\naccepted": "none made" if speed["draft_acceptance"] is None else f"{speed['draft_acceptance']:.0%}",
    }
