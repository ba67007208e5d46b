"""Draws what speed.py saved: a row for each file and depth, with prefill on the left and decode on the right.

python benchmarks/chart.py speed.json docs/speed.svg
"""

import argparse
import json
from collections.abc import Iterator
from html import escape
from pathlib import Path
from statistics import median

COLOURS = ("#1f6feb", "#e08a1e", "#8c959f", "#2da44e", "#a475f9", "#bf3989")  # ours is the first
MARGIN, LABELS, PANEL, LONGEST_BAR = 20, 150, 320, 250
TOP, BAR, GAP = 116, 16, 16
WIDTH = 2 * MARGIN + LABELS + 2 * PANEL
LEFT = {"prefill": MARGIN + LABELS, "decode": MARGIN + LABELS + PANEL}
FAINT, BOLD = 'fill="#59636e"', 'font-weight="600"'


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{height}" rx="2" fill="{colour}"/>'


def heading(report: dict, colours: dict[str, str]) -> Iterator[str]:
    yield text(MARGIN, 30, "Tokens a second", f'{BOLD} font-size="16"')
    yield text(MARGIN, 48, f"{report['cpu']}, {report['threads']} threads. Medians; each row has its own scale.", FAINT)
    x = MARGIN
    for name, colour in colours.items():
        yield box(x, 62, 12, 12, colour) + text(x + 17, 72, name)
        x += 40 + 7 * len(name)
    yield text(LEFT["prefill"], TOP - 14, f"Prefill, {report['prompt_tokens']} tokens", BOLD)
    yield text(LEFT["decode"], TOP - 14, f"Decode, {report['new_tokens']} tokens", BOLD)


def row(run: dict, y: int, colours: dict[str, str]) -> Iterator[str]:
    yield box(MARGIN, y - GAP / 2 - 1, WIDTH - 2 * MARGIN, 1, "#e1e4e8")
    yield text(MARGIN, y + 11, run["file"], BOLD) + text(MARGIN, y + 27, f"depth {run['depth']:,}", FAINT)
    for phase, x in LEFT.items():
        speeds = {name: median(result[phase]) for name, result in run["engines"].items()}
        for index, (name, speed) in enumerate(speeds.items()):
            top, length = y + index * BAR, LONGEST_BAR * speed / max(speeds.values())
            mark = "≈" if phase in run["engines"][name]["estimated"] else ""
            label = f"{mark}{speed:,.{0 if speed >= 100 else 1}f}"
            yield box(x, top, length, BAR - 3, colours[name]) + text(x + length + 6, top + 11, label)


def chart(report: dict) -> str:
    names = dict.fromkeys(name for run in report["runs"] for name in run["engines"])
    colours = {name: COLOURS[index % len(COLOURS)] for index, name in enumerate(names)}
    shapes, y = [*heading(report, colours)], TOP
    for run in report["runs"]:
        shapes += row(run, y, colours)
        y += max(2, len(run["engines"])) * BAR + GAP
    style = 'font-family="system-ui, Helvetica, Arial, sans-serif" font-size="12" fill="#1f2328"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {y}" {style}>'
    return "\n".join([opening, box(0, 0, WIDTH, y, "white"), *shapes, "</svg>\n"])  # white, for dark pages too


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path)
    arguments = parser.parse_args()
    arguments.svg.write_text(chart(json.loads(arguments.json.read_text())), encoding="utf-8")
