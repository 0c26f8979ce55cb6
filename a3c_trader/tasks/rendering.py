"""Frames for `TradingEnv.render`."""

import numpy as np
from matplotlib.figure import Figure

from a3c_trader.plotting import GREEN, GREY, RED, rasterize_figure, use_plot_style


@use_plot_style()
def render_price_frame(closes: np.ndarray, position: float, equity: float) -> np.ndarray:
    """Return an RGB plot of `closes`: green if `position` is long, red if short, grey if flat."""
    figure = Figure(figsize=(5, 3), dpi=96, layout="constrained")
    axes = figure.subplots()
    color = GREEN if position > 0 else RED if position else GREY
    axes.plot(range(1 - len(closes), 1), closes, color=color)
    axes.set(title=f"Position {position:,.10g}, equity {equity:,.0f}", xlabel="Bars ago")
    return rasterize_figure(figure)
