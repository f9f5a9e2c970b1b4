"""Draws the steps' ratios as an SVG bar chart.

It has no background, and its colours keep their contrast on both white and near-black:
a page's theme need not match the `prefers-color-scheme` that an image sees.
"""

import math
from html import escape
from statistics import median

from .figures import compared_steps, to_bare
from .results import Samples
from .systems import PEERS, REWINDFS

MOUNTS = [REWINDFS, *PEERS]
INK = "#767d86"
COLOURS = dict(zip(MOUNTS, ("#2f81f7", "#c4812b", "#8a919b"), strict=True))
WIDTH, LEFT, RIGHT, TOP, BOTTOM = 760, 100, 56, 76, 30
BAR, PITCH, GROUP_GAP = 10, 12, 11
TITLE = "Time as a multiple of the bare disk's (shorter is better)"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, colour: str) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{BAR}"'
    return f'<rect {place} rx="2" fill="{colour}"/>'


def rule(x: float, bottom: float, style: str) -> str:
    return f'<path d="M{x:.1f} {TOP - 6}V{bottom}" stroke="{INK}" {style}/>'


def heading() -> list[str]:
    shapes = [text(LEFT, 20, TITLE, 'font-size="15" font-weight="600"')]
    for at, (system, colour) in enumerate(COLOURS.items()):
        x = LEFT + at * 110
        shapes += [box(x, 34, BAR, colour), text(x + 16, 43.5, system)]
    return shapes


def draw(samples: Samples) -> str:
    ratios = {
        step: {system: median(to_bare(samples, step, system)) for system in MOUNTS}
        for step in compared_steps(samples)
    }
    longest = max(max(group.values()) for group in ratios.values())
    ticks = (base * 10**power for power in range(9) for base in (1, 2, 5))
    tick = next(tick for tick in ticks if longest / tick <= 10)
    end = math.ceil(longest / tick) * tick
    scale = (WIDTH - LEFT - RIGHT) / end
    group_height = len(MOUNTS) * PITCH + GROUP_GAP
    bottom = TOP + len(ratios) * group_height - GROUP_GAP + 4

    shapes = heading()
    centred = 'text-anchor="middle" font-size="11"'
    for value in range(0, end + 1, tick):
        x = LEFT + value * scale
        shapes.append(rule(x, bottom, 'stroke-opacity="0.2"'))
        shapes.append(text(x, bottom + 16, f"{value}×", centred))
    shapes.append(rule(LEFT + scale, bottom, 'stroke-dasharray="3 3"'))
    shapes.append(text(LEFT + scale, TOP - 11, "bare disk", centred))
    for row, (step, group) in enumerate(ratios.items()):
        top = TOP + row * group_height
        weight = 700 if step == "total" else 400
        style = f'text-anchor="end" font-weight="{weight}"'
        shapes.append(text(LEFT - 10, top + PITCH + 9.5, step, style))
        for at, (system, ratio) in enumerate(group.items()):
            y, colour = top + at * PITCH, COLOURS[system]
            shapes.append(box(LEFT, y, ratio * scale, colour))
            # A short bar's label keeps clear of the dashed line.
            x = LEFT + max(ratio, 1) * scale + 5
            shapes.append(text(x, y + 9, f"{ratio:.2f}", 'font-size="11"'))

    height = bottom + BOTTOM
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" role="img" fill="{INK}" font-size="13" '
        'font-family="system-ui, Helvetica, Arial, sans-serif">'
    )
    return "\n".join([opening, f"<title>{escape(TITLE)}</title>", *shapes, "</svg>\n"])
