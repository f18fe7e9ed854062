"""Draws the results of `dense.py` as an SVG bar chart: `chart.py build/benchmarks/dense.json > docs/dense.svg`."""

import json
import math
import sys
from html import escape
from pathlib import Path
from typing import Any

ROW, TOP, LEFT, WIDTH = 16, 44, 250, 470
LOWEST, HIGHEST = 0.8, 6.0
TICKS = (0.8, 1, 1.25, 1.5, 2, 3, 5)


def place(ratio: float) -> float:
    return LEFT + WIDTH * math.log(max(ratio, LOWEST) / LOWEST) / math.log(HIGHEST / LOWEST)


def chart(results: list[dict[str, Any]]) -> str:
    groups = list(dict.fromkeys(result["group"] for result in results))
    bottom = TOP + ROW * len(results)
    marks = ['<text x="8" y="16">Speed over cuBLAS, log scale. Bar: the best instance. Dot: the untuned choice.</text>']
    for tick in TICKS:
        colour = "#444" if tick == 1 else "#ddd"
        marks.append(f'<path d="M{place(tick):.0f} {TOP - 4}V{bottom}" stroke="{colour}"/>')
        marks.append(f'<text x="{place(tick):.0f}" y="{TOP - 8}" text-anchor="middle">{tick}</text>')
    for row, result in enumerate(sorted(results, key=lambda result: groups.index(result["group"]))):
        y, best = TOP + ROW * row, result["peer_us"] / result["best_us"]
        left, right = sorted((place(1), place(best)))
        untuned, colour = place(result["peer_us"] / result["untuned_us"]), "#2a78c2" if best >= 1 else "#d9622b"
        marks += [
            f'<text x="8" y="{y + 12}" fill="#666">{escape(result["group"])}</text>',
            f'<text x="76" y="{y + 12}">{escape(result["name"])}</text>',
            f'<rect x="{left:.1f}" y="{y + 2}" width="{right - left:.1f}" height="{ROW - 4}" fill="{colour}"/>',
            f'<circle cx="{untuned:.1f}" cy="{y + ROW // 2}" r="2.5"/>',
            f'<text x="{max(right, untuned) + 7:.0f}" y="{y + 12}">{best:.2f}</text>',
        ]
    size = f'width="{LEFT + WIDTH + 20}" height="{bottom + 8}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *marks, "</svg>"])


if __name__ == "__main__":
    print(chart(json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))))
