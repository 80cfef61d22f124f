"""Draws what `grpo.py` wrote: `python examples/grpo_chart.py grpo.json grpo.svg`."""

import argparse
import json
import math
from html import escape
from pathlib import Path
from typing import Any

TRAINERS = {"trl": ("stock TRL", "#adb5bd"), "samebits": ("samebits", "#0b7285")}  # the last is on top
PANELS = {"reward": "Mean reward", "gap": "Largest gap between sampler and trainer, in nats"}
LEFT, TOP, WIDTH, HEIGHT, GAP = 50, 64, 400, 200, 70


def text(x: float, y: float, words: str, size: int = 11, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-size="{size}" text-anchor="{anchor}">{escape(words)}</text>'


def line(points: list[tuple[float, float]], colour: str, width: int = 1) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def ticks(largest: float) -> list[float]:
    """Round numbers from 0, of which the last is at least `largest`."""
    power = 10 ** math.floor(math.log10(largest / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if 6 * power * factor >= largest)
    return [step * n for n in range(math.ceil(largest / step) + 1)]


def panel(left: float, column: str, results: dict[str, Any]) -> list[str]:
    rows = [row for result in results.values() for row in result["steps"]]
    if not all(math.isfinite(row[column]) for row in rows):
        raise SystemExit(f"A {column} is not finite, so a run has failed. Train again.")
    across, up = ticks(max(6, *(row["step"] for row in rows))), ticks(max(row[column] for row in rows) or 1)

    def at(step: float, value: float) -> tuple[float, float]:
        return left + WIDTH * step / across[-1], TOP + HEIGHT * (1 - value / up[-1])

    parts = [
        text(left, TOP - 12, PANELS[column], 13, "start"),
        text(left + WIDTH / 2, TOP + HEIGHT + 34, "step"),
    ]
    for value in up:
        parts.append(line([at(0, value), at(across[-1], value)], "#e9ecef"))
        parts.append(text(left - 8, at(0, value)[1] + 4, f"{value:g}", anchor="end"))
    parts += [text(at(step, 0)[0], TOP + HEIGHT + 17, f"{step:g}") for step in across]
    for name, result in results.items():
        parts.append(line([at(row["step"], row[column]) for row in result["steps"]], TRAINERS[name][1], 2))
    return parts


def draw(written: dict[str, Any]) -> str:
    results = {name: written[name] for name in TRAINERS if name in written}
    width, height = LEFT + 2 * WIDTH + GAP + 20, TOP + HEIGHT + 46
    devices = " and ".join(sorted({result["device"] for result in results.values()}))
    parts = [f'<rect width="{width}" height="{height}" fill="#fff"/>']
    parts.append(text(LEFT, 24, f"GRPO on sums, on {devices}", 14, "start"))
    for place, name in enumerate(reversed(results)):
        x, (label, colour) = width - 210 + 100 * place, TRAINERS[name]
        parts += [line([(x, 20), (x + 12, 20)], colour, 12), text(x + 17, 24, label, 12, "start")]
    for place, column in enumerate(PANELS):
        parts += panel(LEFT + place * (WIDTH + GAP), column, results)
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif">'
    return "\n".join([head, *parts, "</svg>\n"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path)
    args = parser.parse_args()
    args.svg.write_text(draw(json.loads(args.json.read_text())))
