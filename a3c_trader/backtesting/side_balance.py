"""The balance of a market-neutral account, whose sides have equal beta-adjusted sizes."""

from typing import NamedTuple, Self

import numpy as np

from a3c_trader.backtesting.portfolio_simulator import PortfolioSimulator
from a3c_trader.evaluation.metrics import divide_or_zero


class SideBalancer(NamedTuple):
    """Scales the two sides of each account. Its arrays have one element for each position record.

    Attributes:
        current_weights: The signed position values, as fractions of equity.
        equity_lots: The lots that the whole equity buys, or 0 without a price.
        min_weights: The lowest weights allowed: in a ban, a short cannot be opened or increased.
    """

    accounts: np.ndarray
    betas: np.ndarray
    current_weights: np.ndarray
    equity_lots: np.ndarray
    is_tradable: np.ndarray
    min_weights: np.ndarray

    @classmethod
    def from_positions(cls, simulator: PortfolioSimulator, positions: np.ndarray) -> Self:
        panel = simulator.panel
        date_index = simulator.date_index
        accounts = positions["account"].astype(int)
        codes = positions["code"].astype(int)
        equities = np.maximum(simulator.accounts["equity"], 0)[accounts]
        equity_lots = equities / panel.compute_lot_values(date_index)[codes]
        weights = divide_or_zero(positions["lots"], equity_lots)
        is_shortable = panel.get_shortable_mask(date_index)[codes]
        return cls(
            accounts,
            panel.compute_betas(date_index)[codes],
            weights,
            equity_lots,
            panel.is_tradable[date_index, codes],
            np.where(is_shortable, -np.inf, np.minimum(weights, 0)),
        )

    def sum_by_account(self, values: np.ndarray) -> np.ndarray:
        """Return, for each record, the sum of `values` over its account."""
        return np.bincount(self.accounts, values)[self.accounts]

    def balance_sides(self, weights: np.ndarray, gross: np.ndarray | None = None) -> np.ndarray:
        """Return `weights` with each side scaled to the same beta-adjusted size.

            size = gross / (1 / mean long beta + 1 / mean short beta)

        `gross` is by default that of `weights`. An untradable position keeps its weight. If a ban
        keeps the short side smaller, the long side follows it, so a side alone is closed.
        """
        if gross is None:
            gross = self.sum_by_account(abs(weights))
        weights = np.where(self.is_tradable, weights, self.current_weights)
        longs = np.maximum(weights, 0)
        shorts = np.maximum(-weights, 0)
        long_beta, short_beta = (
            divide_or_zero(self.sum_by_account(side * self.betas), self.sum_by_account(side))
            for side in (longs, shorts)
        )
        size = divide_or_zero(gross * long_beta * short_beta, long_beta + short_beta)
        shorts = np.minimum(self._scale_side(shorts, size), -self.min_weights)
        return self._scale_side(longs, self.sum_by_account(shorts * self.betas)) - shorts

    def _scale_side(self, weights: np.ndarray, size: np.ndarray) -> np.ndarray:
        """Scale the tradable part of one side's absolute `weights`, for a beta-adjusted `size`."""
        sizes = weights * self.betas
        frozen_size = self.sum_by_account(sizes * ~self.is_tradable)
        tradable_size = self.sum_by_account(sizes * self.is_tradable)
        scales = divide_or_zero(np.maximum(size - frozen_size, 0), tradable_size)
        return np.where(self.is_tradable, weights * scales, weights)
