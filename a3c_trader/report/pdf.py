"""A comparison's report.pdf: the summary table, the return plot, and one page per metric."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from a3c_trader.report.html_report import TextTable
from a3c_trader.report.loss_plots import (
    MetricTables,
    build_metric_series,
    format_metric_axes,
    merge_duplicate_tables,
)
from a3c_trader.report.plots import build_series_figure
from a3c_trader.report.series import truncate_label
from a3c_trader.utils import atomic_write

AXIS_COLUMNS = ("steps", "updates", "seconds")
ROWS_PER_PAGE = 16
MAX_TABLE_ROWS = 6 * ROWS_PER_PAGE
CHARACTERS_PER_LINE = 165  # at the table's default font size
# In figure coordinates.
LEFT_MARGIN = 0.04
TABLE_WIDTH = 0.92
LINE_HEIGHT = 0.034


def render_table_pages(title: str, notes: Sequence[str], table: TextTable) -> Iterator[Figure]:
    """Yield the pages of `table`, with `title` on every page and `notes` on the first."""
    rows = [[truncate_label(str(cell)) for cell in row] for row in table.rows]
    if len(rows) > MAX_TABLE_ROWS:
        notes = [*notes, f"The first {MAX_TABLE_ROWS} runs follow, and summary.csv has them all."]
    widths = np.array([[len(text) + 2 for text in row] for row in [table.header, *rows]]).max(0)
    right_edges = LEFT_MARGIN + TABLE_WIDTH * widths.cumsum() / widths.sum()
    font_size = 8 * min(CHARACTERS_PER_LINE / widths.sum() / 1.15, 1)
    note_lines = [line for note in notes for line in textwrap.wrap(note, 140)]
    for first_row in range(0, min(len(rows), MAX_TABLE_ROWS), ROWS_PER_PAGE):
        figure = Figure(figsize=(10, 5.6))
        figure.text(LEFT_MARGIN, 0.94, title, fontsize=12, fontweight="bold")
        lines = [] if first_row else note_lines
        for line_index, line in enumerate(lines):
            font_weight = "normal" if line_index else "bold"
            figure.text(LEFT_MARGIN, 0.89 - LINE_HEIGHT * line_index, line, fontweight=font_weight)
        page_rows = [table.header, *rows[first_row : first_row + ROWS_PER_PAGE]]
        for row_index, row in enumerate(page_rows):
            y = 0.86 - LINE_HEIGHT * (len(lines) + row_index)
            font_weight = "normal" if row_index else "bold"
            figure.text(LEFT_MARGIN, y, row[0], fontsize=font_size, fontweight=font_weight)
            for x, text in zip(right_edges[1:], row[1:], strict=True):
                figure.text(x, y, text, fontsize=font_size, fontweight=font_weight, ha="right")
        yield figure


def render_metric_pages(tables: MetricTables) -> Iterator[Figure]:
    """Yield one page per metric column of `tables`."""
    tables = merge_duplicate_tables(tables)
    for name in dict.fromkeys(name for table in tables.values() for name in table):
        if name in AXIS_COLUMNS or not (series_list := build_metric_series(tables, name)):
            continue
        figure = build_series_figure(series_list, name.replace("_", " ").capitalize())
        format_metric_axes(figure.axes[0], series_list)
        figure.axes[0].set_xlabel("Agent steps")
        yield figure


def write_pdf(path: Path, pages: Iterator[Figure]) -> None:
    with atomic_write(path) as temporary_path, PdfPages(temporary_path) as pdf:
        for page in pages:
            pdf.savefig(page)
