#!/usr/bin/env python3
"""Draw the price and the floor of runs as an SVG. Each file is the output of replay.py."""

import argparse
from html import escape
from pathlib import Path

from manifests import Json, read_json

WIDTH, HEIGHT, MARGIN = 380, 200, 40
LINES = {"pricePerHour": ("price", "#0969da"), "floorPerHour": ("floor", "#bc4c00")}


def text(x: float, y: float, words: str, colour: str = "#24292f") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}">{escape(words)}</text>'


def panel(title: str, samples: list[Json], left: int) -> list[str]:
    length = samples[-1]["second"]
    top = max(sample[field] for sample in samples for field in LINES)
    bottom = MARGIN + HEIGHT
    parts = [
        text(left, MARGIN - 16, f"{title}: USD per hour"),
        text(left - 26, MARGIN + 5, f"{top:.0f}"),
        text(left - 14, bottom + 14, "0"),
        text(left + WIDTH - 44, bottom + 18, f"{length / 60:.0f} min"),
        f'<path d="M{left} {MARGIN}V{bottom}h{WIDTH}" fill="none" stroke="#8c959f"/>',
    ]
    for at, (field, (name, colour)) in enumerate(LINES.items()):
        points = " ".join(
            f"{left + WIDTH * it['second'] / length:.0f},{bottom - HEIGHT * it[field] / top:.0f}"
            for it in samples
        )
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}"/>')
        parts.append(text(left + WIDTH - 90 + 50 * at, MARGIN - 16, name, colour))
    return parts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="a file's name is its panel's title")
    runs = parser.parse_args().runs
    step = WIDTH + 2 * MARGIN
    size = f'width="{step * len(runs)}" height="{HEIGHT + 2 * MARGIN}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">')
    print('<rect width="100%" height="100%" fill="#ffffff"/><g font-size="13">')
    for at, run in enumerate(runs):
        print("\n".join(panel(run.stem, read_json(run)["samples"], MARGIN + step * at)))
    print("</g></svg>")


if __name__ == "__main__":
    main()
