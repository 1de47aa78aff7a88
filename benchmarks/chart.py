"""Draws a bar chart from what peers.py has saved."""

import argparse
import json
from html import escape
from pathlib import Path

_LABELS, _BARS, _ROW = 250, 400, 28


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speeds", type=Path)
    parser.add_argument("output", type=Path, help="an SVG file")
    parser.add_argument("title")
    arguments = parser.parse_args()
    speeds = sorted(json.loads(arguments.speeds.read_text()).items(), key=lambda item: -item[1])
    size = f'width="{_LABELS + _BARS + 70}" height="{_ROW * (len(speeds) + 2)}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">',
        f'<rect {size} fill="white"/>',
        f'<text x="12" y="24" font-weight="bold">{escape(arguments.title)}</text>',
    ]
    for row, (name, speed) in enumerate(speeds):
        top, length = _ROW * row + 42, _BARS * speed / speeds[0][1]
        colour = "#1f6feb" if name.startswith("edgekit") else "#8c959f"
        parts += [
            f'<text x="{_LABELS - 8}" y="{top + 15}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{_LABELS}" y="{top}" width="{length:.0f}" height="20" fill="{colour}"/>',
            f'<text x="{_LABELS + length + 6:.0f}" y="{top + 15}">{speed:.1f}</text>',
        ]
    arguments.output.write_text("\n".join([*parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
