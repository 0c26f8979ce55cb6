"""MP4 encoding, which requires the `video` extra."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from a3c_trader.plotting import rasterize_figure, use_plot_style
from a3c_trader.utils import atomic_write, import_extra

FRAMES_PER_SECOND = 15
TRADING_FRAME_COUNT = 120
MIN_FRAME_SIDE_PIXELS = 256  # Smaller frames are upscaled by an integer factor.


def write_video(path: Path, frames: Iterable[np.ndarray]) -> None:
    """Encode `frames`, which are RGB arrays of equal shape, as an MP4 file at `path`."""
    ffmpeg = import_extra("imageio_ffmpeg", "video")
    writer = None
    with atomic_write(path) as temporary_path:
        for frame in frames:
            scale_factor = max(1, MIN_FRAME_SIDE_PIXELS // min(frame.shape[:2]))
            image = frame.repeat(scale_factor, 0).repeat(scale_factor, 1)
            # H.264 requires even dimensions.
            height, width = (length // 2 * 2 for length in image.shape[:2])
            if writer is None:
                writer = ffmpeg.write_frames(
                    str(temporary_path.absolute()),
                    (width, height),
                    fps=FRAMES_PER_SECOND,
                    macro_block_size=2,
                )
                writer.send(None)
            writer.send(np.ascontiguousarray(image[:height, :width], np.uint8))
        assert writer
        writer.close()


@use_plot_style()
def record_trading(path: Path, draw_figure: Callable[[], Figure]) -> None:
    """Write a video to `path` that reveals the P&L plot from `draw_figure` from left to right."""
    figure = draw_figure()
    figure.set_dpi(90)
    final_frame = rasterize_figure(figure)
    for axes in figure.axes:
        for artist in (*axes.lines, *axes.collections):
            artist.set_visible(False)
    frame = rasterize_figure(figure)
    bounding_box = figure.axes[0].get_window_extent()

    def generate_frames() -> Iterator[np.ndarray]:
        for width in np.linspace(bounding_box.x0, bounding_box.x1, TRADING_FRAME_COUNT).astype(int):
            frame[:, :width] = final_frame[:, :width]
            yield frame

    write_video(path, generate_frames())
