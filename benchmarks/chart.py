"""Draws the README's bar chart from the table of runtimes in docs/benchmarks.md."""

import itertools
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
TITLE = "Tokens a second on two CPU cores, in about 4 bits"
_HEADING = "| Tokens/s | Weights |"
_LABELS, _BARS, _ROW = 190, 420, 22


def read_table() -> dict[str, dict[str, float]]:
    """Each model's speeds, by runtime. The table's last column is a ratio."""
    lines = (DOCS / "benchmarks.md").read_text(encoding="utf-8").partition(_HEADING)[2].splitlines()
    runtimes, _, *rows = (
        [cell.strip(" *") for cell in x.strip("|").split("|")] for x in itertools.takewhile(bool, lines)
    )
    return {
        f"{model}, {weights.lower()} weights": {
            runtime: float(found[0])
            for runtime, cell in zip(runtimes[:-1], cells, strict=False)
            if (found := re.match(r"[\d.]+", cell))
        }
        for model, weights, *cells in rows
    }


def main() -> None:
    parts, top = [f'<text x="12" y="24" font-weight="bold" font-size="16">{TITLE}</text>'], 36
    for model, speeds in read_table().items():
        parts.append(f'<text x="12" y="{top + 20}" font-weight="bold">{escape(model)}</text>')
        top += 28
        for runtime, speed in speeds.items():
            length, colour = _BARS * speed / max(speeds.values()), "#1f6feb" if "edgekit" in runtime else "#8c959f"
            parts += [
                f'<text x="{_LABELS - 8}" y="{top + 13}" text-anchor="end">{escape(runtime)}</text>',
                f'<rect x="{_LABELS}" y="{top}" width="{length:.0f}" height="17" fill="{colour}"/>',
                f'<text x="{_LABELS + length + 6:.0f}" y="{top + 13}">{speed:g}</text>',
            ]
            top += _ROW
    size = f'width="{_LABELS + _BARS + 60}" height="{top + 10}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
    (DOCS / "speed.svg").write_text("\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
