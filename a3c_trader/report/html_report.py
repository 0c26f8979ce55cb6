"""report.html: a self-contained, responsive page of text, tables and SVG plots."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from a3c_trader import __version__
from a3c_trader.report.series import PlotSeries, downsample_rows
from a3c_trader.settings import Settings
from a3c_trader.utils import decode_surrogates, write_text

if TYPE_CHECKING:
    import jinja2

HTML_REPORT_FILE = "report.html"
VIEW_BOX_SIZE = 1000  # the side of the square SVG viewBox, which CSS scales to the page
MAX_SVG_POINTS = 700
X_TICK_COUNT = 4


class HeatmapCell(NamedTuple):
    text: str
    intensity: float  # from -1 (red) to 1 (green)


class TextTable(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str | HeatmapCell]]


@dataclass(frozen=True)
class Section:
    """One section of the report. The template unpacks the fields in this order."""

    title: str
    notes: Sequence[str] = ()
    table: TextTable | None = None
    series_list: Sequence[PlotSeries] = ()
    bars: Sequence[tuple[str, float, str]] = ()  # (label, length from 0 to 1, formatted value)
    definitions: Sequence[tuple[str, str]] = ()  # (term, description)
    is_percentage: bool = True


class ReportConclusion(NamedTuple):
    """The box at the top of the report. The template unpacks the fields in this order."""

    text: str
    next_step: str
    is_significant: bool = False
    language: str = "en"


class SvgShape(NamedTuple):
    series: PlotSeries
    line_points: str
    band_points: str


class SvgPlot(NamedTuple):
    shapes: list[SvgShape]
    y_ticks: list[tuple[float, str]]  # (offset from the top in percent, label)
    x_labels: list[str]


def build_svg_plot(series_list: Sequence[PlotSeries], is_percentage: bool) -> SvgPlot:
    """Convert `series_list` to viewBox coordinates.

    Tick labels are positioned outside the SVG, so that their font size does not scale with it.
    """
    from matplotlib.ticker import MaxNLocator

    tables = [
        table
        for series in series_list
        for table in (series.values, series.band)
        if table is not None
    ]
    values = np.concatenate([table.to_numpy(float).ravel() for table in tables])
    values = values[np.isfinite(values)]
    if is_percentage:
        values = np.append(values, 0)
    y_max = values.max() if np.ptp(values) else values.max() + 0.01
    ticks = np.array(MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(values.min(), y_max))
    x_min = min(table.index[0] for table in tables)
    x_max = max(table.index[-1] for table in tables)

    def format_points(curve: pd.Series) -> list[str]:
        curve = downsample_rows(curve.dropna(), MAX_SVG_POINTS)
        if x_max > x_min:
            x_values = VIEW_BOX_SIZE * (curve.index - x_min) / (x_max - x_min)
        else:
            x_values = [0] * len(curve)
        y_values = VIEW_BOX_SIZE * (ticks[-1] - curve) / np.ptp(ticks)
        return [f"{x:.1f},{y:.1f}" for x, y in zip(x_values, y_values, strict=True)]

    def build_shape(series: PlotSeries) -> SvgShape:
        line_points = [] if series.values is None else format_points(series.values)
        band_points = []
        if series.band is not None:
            lower_points, upper_points = (format_points(bound) for _, bound in series.band.items())
            band_points = lower_points + upper_points[::-1]
        return SvgShape(series, " ".join(line_points), " ".join(band_points))

    def format_y_label(y: float) -> str:
        # Adding 0 converts -0.0 to 0.0.
        return f"{round(100 * y, 8) + 0:,g}%" if is_percentage else f"{round(y, 10) + 0:,g}"

    y_ticks = [(100 * (ticks[-1] - y) / np.ptp(ticks), format_y_label(y)) for y in ticks]
    return SvgPlot(list(map(build_shape, series_list)), y_ticks, format_x_labels(x_min, x_max))


def format_x_labels(x_min: pd.Timestamp | float, x_max: pd.Timestamp | float) -> list[str]:
    """Return `X_TICK_COUNT` evenly spaced tick labels from `x_min` to `x_max`."""
    ticks = [x_min + (x_max - x_min) * index / (X_TICK_COUNT - 1) for index in range(X_TICK_COUNT)]
    if not isinstance(x_min, pd.Timestamp):
        return [f"{tick:,.0f}" for tick in ticks]
    day_count = pd.Timedelta(x_max - x_min).days
    date_format = "%Y-%m" if day_count > 180 else "%Y-%m-%d" if day_count > 2 else "%m-%d %H:%M"
    return [format(tick, date_format) for tick in ticks]


def format_command(settings: Settings) -> str:
    """Return the shell command that reproduces the explicitly set `settings`."""
    arguments = ["python", "main.py"]
    for name, value in settings.get_explicit_values().items():
        if isinstance(value, bool):
            arguments.append(f"--{'' if value else 'no_'}{name}")
        elif value not in (None, ()) and not isinstance(value, dict) and name != "stop_file":
            items = value if isinstance(value, tuple) else [value]
            arguments.append(f"--{name}")
            arguments += [
                f"{item:.12g}" if isinstance(item, float) else str(item) for item in items
            ]
    return shlex.join(arguments)


@cache
def load_template() -> jinja2.Template:
    import jinja2

    source = Path(__file__).with_name("html_report.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)


def write_html_report(
    directory: Path,
    title: str,
    conclusion: ReportConclusion,
    sections: Sequence[Section],
    settings: Settings,
) -> None:
    html = load_template().render(
        title=title,
        conclusion=conclusion,
        sections=[vars(section).values() for section in sections],
        build_svg_plot=build_svg_plot,
        command=format_command(settings),
        version=__version__,
    )
    write_text(directory / HTML_REPORT_FILE, decode_surrogates(html))
