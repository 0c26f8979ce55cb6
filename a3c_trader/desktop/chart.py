"""Widgets that plot a run's metrics.csv during training and display its final image."""

import csv
from pathlib import Path

from matplotlib.backends.backend_qtagg import FigureCanvasQTAgg
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from PySide6.QtCore import Qt, QTimer
from PySide6.QtGui import QPixmap, QResizeEvent
from PySide6.QtWidgets import QComboBox, QLabel, QSizePolicy, QVBoxLayout, QWidget

MAX_PLOTTED_POINTS = 2000
POLL_INTERVAL_MS = 1000


class LiveChart(QWidget):
    """A line plot of one column of metrics.csv, updated by polling the file."""

    def __init__(self) -> None:
        super().__init__()
        self.path: Path | None = None
        self.rows: list[list[str]] = []
        self.byte_offset = 0
        self.metric_selector = QComboBox()
        self.metric_selector.currentIndexChanged.connect(self._draw_metric)
        self.canvas = FigureCanvasQTAgg(Figure(layout="constrained"))
        self.axes = self.canvas.figure.subplots()
        (self.line,) = self.axes.plot([], [], marker=".")
        self.axes.set_xlabel("Agent steps")
        self.axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        self.axes.grid(alpha=0.25)
        layout = QVBoxLayout(self)
        layout.addWidget(self.metric_selector)
        layout.addWidget(self.canvas)
        self.timer = QTimer(self, interval=POLL_INTERVAL_MS)
        self.timer.timeout.connect(self.read_new_rows)
        self.timer.start()

    def watch_file(self, path: Path) -> None:
        """Discard the current rows and start polling `path`."""
        self.path = path
        self.rows = []
        self.byte_offset = 0
        self.metric_selector.clear()

    def read_new_rows(self) -> None:
        """Read the complete lines appended since the last call, and redraw the plot."""
        if not self.path:
            return
        try:
            with self.path.open("rb") as file:
                file.seek(self.byte_offset)
                content, newline, _ = file.read().rpartition(b"\n")
        except OSError:  # The file does not exist yet, or another process has locked it.
            return
        if not newline:
            return
        self.byte_offset += len(content) + 1
        self.rows += csv.reader(content.decode("utf-8").splitlines())
        if not self.metric_selector.count():
            self.metric_selector.addItems(self.rows[0][3:])
            self.metric_selector.setCurrentText("validation_score")
        self._draw_metric()

    def _draw_metric(self) -> None:
        points = []
        if self.rows and (metric := self.metric_selector.currentText()):
            column_index = self.rows[0].index(metric)
            points = [
                (float(row[0]), float(row[column_index]))
                for row in self.rows[1:]
                if row[column_index]
            ]
        points = points[:: len(points) // MAX_PLOTTED_POINTS + 1]
        self.line.set_data([x for x, _ in points], [y for _, y in points])
        self.axes.relim()
        self.axes.autoscale_view()
        self.canvas.draw_idle()


class ImageView(QLabel):
    """A label that scales its image to the widget's size, preserving the aspect ratio."""

    def __init__(self) -> None:
        super().__init__("The result appears here when a run ends.")
        self.image = QPixmap()
        self.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)

    def load_image(self, path: Path) -> None:
        self.image = QPixmap(str(path))
        self._scale_image()

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._scale_image()

    def _scale_image(self) -> None:
        if not self.image.isNull():
            scaled_image = self.image.scaled(
                self.size(),
                Qt.AspectRatioMode.KeepAspectRatio,
                Qt.TransformationMode.SmoothTransformation,
            )
            self.setPixmap(scaled_image)
