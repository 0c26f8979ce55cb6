"""The color palette, Matplotlib style and rasterizer shared by reports and Gymnasium environments.

Matplotlib is imported inside the functions, so that importing only the colors stays fast.
"""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
RED = "#D55E00"
GREY = "#777777"
BLACK = "#222222"
PURPLE = "#5E3C99"
BROWN = "#8C6D31"
# The Okabe-Ito colors come first, because color-blind readers can distinguish them.
COLOR_CYCLE = [BLUE, ORANGE, GREEN, RED, "#CC79A7", "#56B4E9", BROWN, PURPLE]
COLOR_CYCLE += ["#B2182B", "#99C945", "#003C30", "#C51BDE"]
KOREAN_FONTS = ("Malgun Gothic", "AppleGothic", "NanumGothic", "Noto Sans CJK KR")


def filter_font_weight_warning(record: logging.LogRecord) -> bool:
    """Return False for the warning that a font, usually a Korean one, lacks an exact weight."""
    return "font weight" not in str(record.msg)


@contextlib.contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply the project's rcParams and suppress font warnings inside the context."""
    from matplotlib import font_manager, rc_context, rcsetup

    logging.getLogger("matplotlib.font_manager").addFilter(filter_font_weight_warning)
    installed_fonts = {font.name for font in font_manager.fontManager.ttflist}
    rc_params: dict[Any, Any] = {
        "font.family": ["DejaVu Sans", *(name for name in KOREAN_FONTS if name in installed_fonts)],
        "font.size": 9,
        "text.parse_math": False,  # A $ in a label is a literal dollar sign.
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.titlelocation": "left",
        "axes.xmargin": 0.01,
        "axes.prop_cycle": rcsetup.cycler(color=COLOR_CYCLE),
        "grid.alpha": 0.25,
        "lines.linewidth": 1.2,
        "legend.frameon": False,
        "date.converter": "concise",
        "figure.dpi": 150,
    }
    with rc_context(rc_params), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def rasterize_figure(figure: Figure) -> np.ndarray:
    """Return `figure` as a uint8 RGB array of shape (height, width, 3)."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
