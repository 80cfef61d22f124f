"""Draws the README's chart from the first table of benchmarks.md: `python docs/reference/chart.py`."""

from pathlib import Path

HERE = Path(__file__).parent
WORKLOADS = ("burst", "chat", "single", "long", "rollout")
SERVERS = {"samebits": "#0b7285", "vLLM, invariant": "#adb5bd"}
LEFT, BASE, UNIT, CELL, BAR, GAP = 44, 270, 70, 42, 16, 18


def read_table() -> dict[str, dict[str, list[float]]]:
    """An empty cell is 0."""
    section = (HERE / "benchmarks.md").read_text().split("\n##")[1]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")][2:]
    table: dict[str, dict[str, list[float]]] = {}
    for shape, server, *figures in rows:
        if shape.strip():
            servers = table[shape.strip()] = {}
        servers[server.strip(" *")] = [float(figure.replace(",", "").strip() or 0) for figure in figures]
    return table


def text(x: float, y: float, words: str, size: int = 11, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-size="{size}" text-anchor="{anchor}">{words}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" fill="{colour}"/>'


def draw(table: dict[str, dict[str, list[float]]]) -> str:
    measured = {shape: sum(map(bool, servers["vLLM"])) for shape, servers in table.items()}
    width, height = LEFT + sum(measured.values()) * CELL + len(table) * GAP, BASE + 50
    parts = [box(0, 0, width, height, "#fff"), box(LEFT - 6, BASE - UNIT, width - LEFT - 6, 1, "#868e96")]
    parts += [text(LEFT - 10, BASE - ratio * UNIT + 4, f"{ratio}x", anchor="end") for ratio in range(4)]
    parts.append(text(LEFT, 24, "Throughput over vLLM's default, on one H100", 14, "start"))
    for place, (server, colour) in enumerate(SERVERS.items()):
        x = width - 220 + 90 * place
        parts += [box(x, 14, 12, 12, colour), text(x + 17, 24, server, 12, "start")]
    x = LEFT
    for shape, servers in table.items():
        parts.append(text(x + measured[shape] * CELL / 2 - 5, BASE + 37, shape, 13))
        for cell, workload in enumerate(WORKLOADS[: measured[shape]]):
            ratios = [
                servers[each][cell] / servers["vLLM"][cell] if each in servers else 0 for each in SERVERS
            ]
            for place, (ratio, colour) in enumerate(zip(ratios, SERVERS.values(), strict=True)):
                bar = round(ratio * UNIT)
                parts.append(box(x + place * BAR, BASE - bar, BAR, bar, colour))
            parts.append(text(x + BAR / 2, BASE - max(ratios[0], 1) * UNIT - 4, f"{ratios[0]:.2f}"))
            parts.append(text(x + BAR, BASE + 15, workload))
            x += CELL
        x += GAP
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif">'
    return "\n".join([head, *parts, "</svg>\n"])


if __name__ == "__main__":
    (HERE / "bench.svg").write_text(draw(read_table()))
