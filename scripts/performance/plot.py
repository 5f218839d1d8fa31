"""Decode speed against KL, with one panel for each model."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from matplotlib.transforms import Bbox

from .results import AS_STORED, HOTROW, IK, LLAMA_CPP, NATIVE, Results, Row

STYLES = {HOTROW: ("#c43c00", "o"), LLAMA_CPP: ("#1f62a8", "s"), IK: ("#24803c", "D")}  # colour and marker


def point_of(row: Row) -> tuple[float, float]:
    return row.kl["prose"], row.speed["decode"].mean


def overlap(a: Any, b: Any) -> float:
    common = Bbox.intersection(a, b)
    return 0 if common is None else float(common.width * common.height)


def place_label(axes: Any, row: Row, taken: list[Any]) -> None:
    """Puts a row's label at the nearest place that covers nothing in `taken`, and adds it to them."""
    colour = STYLES[row.program][0]
    text = f"{row.file}\n{row.file_bytes / 2**20:.0f} / {row.peak_bytes / 2**20:.0f}"
    label = axes.annotate(
        text, point_of(row), (0, 0), textcoords="offset points", ha="center", va="center", color=colour, size=9
    )
    size, points = label.get_window_extent(), 72 / axes.figure.dpi
    x, y = axes.transData.transform(point_of(row))

    def box(dx: float, dy: float) -> Any:  # in pixels
        return Bbox.from_bounds(x + dx - size.width / 2, y + dy - size.height / 2, size.width, size.height).padded(3)

    def cost(offset: tuple[float, float]) -> float:
        area = box(*offset)
        outside = area.width * area.height - overlap(area, axes.bbox)
        return float(outside + sum(overlap(area, other) for other in taken) + math.hypot(*offset))

    offsets = [
        (across * (size.width / 2 + gap), up * (size.height / 2 + gap))
        for gap in (12, 30, 55, 85)
        for across in (0, 1, -1)
        for up in (1, -1, 0)
        if across or up
    ]
    dx, dy = min(offsets, key=cost)
    label.set_position((dx * points, dy * points))
    taken.append(area := box(dx, dy))
    nearest = (min(max(x, area.x0), area.x1), min(max(y, area.y0), area.y1))
    leader = {"arrowstyle": "-", "color": colour, "linewidth": 0.6, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", point_of(row), axes.transData.inverted().transform(nearest), arrowprops=leader)


def draw_panel(axes: Any, results: Results) -> None:
    right = sorted((row for row in results.rows if row.build == NATIVE and not row.wrong), key=point_of)
    rows = list({(row.program, row.file): row for row in right}.values())  # each file's fastest setting
    lines = []
    for program, (colour, marker) in STYLES.items():
        if not (own := [row for row in rows if row.program == program]):
            continue
        deviations = [row.speed["decode"].deviation or 0 for row in own]
        axes.errorbar(*zip(*map(point_of, own), strict=True), deviations, fmt=marker, color=colour, label=program)
        curve = [point_of(row) for row in own if row.file != AS_STORED]
        lines += axes.plot([x for x, _ in curve], [y for _, y in curve], color=colour, alpha=0.35)
    axes.set_xscale("log")
    axes.margins(x=0.1)
    axes.set_ylim(0, 1.2 * max(point_of(row)[1] for row in rows))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(title=results.model, xlabel="KL on prose (lower is better)", ylabel="Decode, tokens a second")
    axes.grid(alpha=0.2)
    legend = axes.legend(loc="lower right", ncols=len(STYLES), title="Labels: file / peak memory, in MiB")

    taken = [legend.get_window_extent()]
    taken += [Bbox([axes.transData.transform(point_of(row))] * 2).padded(9) for row in rows]
    for row in rows:
        (x, y), deviation = point_of(row), row.speed["decode"].deviation or 0
        taken.append(Bbox(axes.transData.transform([(x, y - deviation), (x, y + deviation)])).padded(4))
    for line in lines:
        if len(line.get_xdata()) > 1:
            along = line.get_path().transformed(axes.transData).interpolated(40).vertices
            taken += [Bbox([point, point]).padded(2) for point in along]
    for row in reversed(rows):  # from the crowded end
        place_label(axes, row, taken)


def draw_plot(models: Sequence[Results], path: Path) -> None:
    height = 5.5 * len(models)  # inches
    figure = Figure(figsize=(10, height), dpi=110)
    FigureCanvasAgg(figure)
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.6 / height, top=1 - 0.4 / height, hspace=0.22)
    for index, results in enumerate(models):
        draw_panel(figure.add_subplot(len(models), 1, index + 1), results)
    figure.savefig(path)
