"""Draws KL divergence against size, from what quality.py has saved."""

import argparse
import json
import math
from html import escape
from pathlib import Path

_LEFT, _TOP, _WIDTH, _HEIGHT = 70, 50, 540, 300
_COLOURS = {"edgekit": "#1f6feb", "llama.cpp": "#8c959f"}
_STEP = 100  # MB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("output", type=Path, help="an SVG file")
    parser.add_argument("title")
    arguments = parser.parse_args()
    results = sorted(json.loads(arguments.results.read_text()), key=lambda each: each["size"])
    sizes, logs = [each["size"] / 1e6 for each in results], [math.log(each["kl"]) for each in results]
    least, most = _STEP * int(sizes[0] / _STEP - 0.5), _STEP * int(sizes[-1] / _STEP + 1)
    low, high = min(logs) - 0.3, max(logs) + 0.3

    def x(megabytes: float) -> int:
        return round(_LEFT + _WIDTH * (megabytes - least) / (most - least))

    def y(divergence: float) -> int:
        return round(_TOP + _HEIGHT * (high - math.log(divergence)) / (high - low))

    size = f'width="{_LEFT + _WIDTH + 60}" height="{_TOP + _HEIGHT + 40}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="white"/>',
        f'<text x="12" y="24" font-weight="bold">{escape(arguments.title)}</text>',
    ]
    for tick in (digit / 10**power for power in range(5) for digit in (1, 2, 5)):
        if low < math.log(tick) < high:
            parts.append(f'<path d="M{_LEFT} {y(tick)}h{_WIDTH}" stroke="#e6e8eb"/>')
            parts.append(f'<text x="{_LEFT - 8}" y="{y(tick) + 4}" text-anchor="end">{tick:g}</text>')
    for tick in range(least, most + 1, _STEP):
        parts.append(f'<text x="{x(tick)}" y="{_TOP + _HEIGHT + 22}" text-anchor="middle">{tick} MB</text>')
    for row, (runtime, colour) in enumerate(_COLOURS.items()):
        own = [(x(each["size"] / 1e6), y(each["kl"]), each["name"]) for each in results if each["runtime"] == runtime]
        points = " ".join(f"{across},{down}" for across, down, _ in own)
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<text x="{_LEFT + _WIDTH - 60}" y="{_TOP + 18 * row}" fill="{colour}">{runtime}</text>')
        for across, down, name in own:
            label = f'x="{across + 6}" y="{down - 6}"' if row else f'x="{across - 6}" y="{down + 16}" text-anchor="end"'
            parts.append(f'<circle cx="{across}" cy="{down}" r="4" fill="{colour}"/>')
            parts.append(f'<text {label} fill="{colour}">{escape(name)}</text>')
    arguments.output.write_text("\n".join([*parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
