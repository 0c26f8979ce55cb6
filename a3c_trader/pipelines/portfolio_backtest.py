"""The backtest of a portfolio: any strategy, beside its baselines and stress tests."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import bottleneck
import numpy as np
import pandas as pd

from a3c_trader.agents.panel import HORIZONS, SCORE_HORIZON_INDEX
from a3c_trader.backtesting.allocation import (
    MAX_DROPOUT_FRACTION,
    SignalStrategy,
    build_actor_strategy,
    build_score_strategy,
    build_target_strategy,
)
from a3c_trader.backtesting.market import describe_carry
from a3c_trader.backtesting.order_sizing import size_target_weight_orders
from a3c_trader.backtesting.panel import MarketPanel
from a3c_trader.backtesting.portfolio_ledger import (
    SimulationLog,
    generate_random_targets,
    simulate_portfolio,
    simulate_random_portfolios,
)
from a3c_trader.backtesting.random_baseline import EQUITY_BAND_PERCENTILES
from a3c_trader.backtesting.rules import align_scores, align_weights, is_constant_rule
from a3c_trader.backtesting.signals import compute_model_signals
from a3c_trader.data.company_names import get_company_names
from a3c_trader.data.liquidity import get_previous_values
from a3c_trader.data.timestamps import format_timestamp
from a3c_trader.data.universe import Universe
from a3c_trader.evaluation.contributions import compute_long_short_columns
from a3c_trader.evaluation.market_index import MarketIndex, load_market_index, record_index
from a3c_trader.evaluation.metrics import (
    compute_median_metrics,
    find_closing_date,
    select_first_account,
)
from a3c_trader.evaluation.portfolio import (
    compute_decile_returns,
    compute_portfolio_metrics,
    compute_rank_correlations,
    evaluate_portfolio_ledger,
)
from a3c_trader.evaluation.round_trips import compute_round_trips
from a3c_trader.evaluation.rule_lookahead import detect_foresight
from a3c_trader.evaluation.significance import HoldoutStatus
from a3c_trader.evaluation.types import Metrics
from a3c_trader.pipelines.base import Backtest
from a3c_trader.report.portfolio_result import PortfolioResult
from a3c_trader.report.summary import RANDOM_MODEL, RULE_MODEL, RunSummary
from a3c_trader.settings import Settings
from a3c_trader.training.model import Model
from a3c_trader.training.portfolio_samples import validate_universe_no_lookahead
from a3c_trader.utils import UserError

log = logging.getLogger("a3c_trader")

RANDOM_ACCOUNT_COUNT = 100
MAX_PLAUSIBLE_RANK_IC = 0.3  # the best real ones are near 0.1
MIN_RANKED_SAMPLES = 2000  # with fewer, chance could exceed MAX_PLAUSIBLE_RANK_IC


@dataclass(frozen=True)
class PortfolioBacktest(Backtest[Universe, PortfolioResult]):
    """`is_long_short` says that the account may sell short, so that its benchmark is cash."""

    panel: MarketPanel
    is_long_short: bool
    index: MarketIndex | None = None

    @classmethod
    def from_universe(cls, universe: Universe, rows: range, settings: Settings) -> Self:
        """Prepare `rows` for trading, and check that the cash and --benchmark suffice."""
        panel = MarketPanel.from_universe(universe, rows, settings)
        panel.validate_initial_cash()
        index = load_market_index(universe, panel.dates, settings)
        return cls(universe, rows, settings, panel, panel.allows_shorts, index)

    @cached_property
    def market_equity(self) -> np.ndarray:
        return self.panel.initial_cash * np.append(
            1, np.cumprod(1 + self.panel.compute_benchmark_returns())
        )

    @property
    def benchmark_equity(self) -> np.ndarray:
        if self.is_long_short:
            return np.full(len(self.rows), self.panel.initial_cash, float)
        return self.market_equity

    def log_costs(self) -> None:
        panel = self.panel
        instruments = panel.market_data.instruments
        costs = instruments[0].format_summary()
        kind_count = len({instrument.format_summary() for instrument in instruments})
        if kind_count > 1:
            costs += f" That is {panel.codes[0]}'s, one of {kind_count:,} kinds."
        carry = describe_carry([self.price_data.price_series[column] for column in panel.columns])
        costs += self.settings.account.describe_stops() + carry
        log.info(costs + self.settings.execution.describe_flags())
        sizing = f"It holds {panel.position_counts[0]:,}"
        if self.price_data.is_derivative:
            sizing = "Each is sized by its risk"
        elif panel.is_market_neutral:
            sizing += " on each side"
        log.info(f"{sizing}, and the balance is {panel.initial_cash:,.10g}.")

    def validate_features(self) -> None:
        validate_universe_no_lookahead(self.price_data, self.rows, self.settings)

    def build_header(self, model_name: str) -> RunSummary:
        header = super().build_header(model_name)
        header.bars = {
            **self.price_data.summarize_range(),
            "codes": len(self.price_data.price_series),
        }
        return header

    def evaluate_models(
        self,
        models: Mapping[range, Model],
        header: RunSummary,
        status: HoldoutStatus,
        fallback_result: PortfolioResult | None = None,
    ) -> PortfolioResult:
        if not fallback_result:
            log.info(f"Testing on {len(self.rows):,} dates.")
        parts = []
        for rows, model in models.items():
            is_last = rows.stop == self.rows.stop
            signals, importance = compute_model_signals(
                model, self.panel, rows, self.settings, measures_importance=is_last
            )
            parts.append(signals)
        scores = np.concatenate([signals.scores for signals in parts])
        action_values = np.concatenate([signals.action_values for signals in parts])
        uses_fallback = [model.uses_fallback(self.settings) for model in models.values()]
        is_fallback_date = np.repeat(uses_fallback, list(map(len, models)))
        varies_sizes = all(model.metadata.has_extended_features for model in models.values())
        strategy = build_actor_strategy(self.panel, action_values, is_fallback_date, varies_sizes)
        is_fallback = all(uses_fallback)
        result = self.evaluate_strategy(
            strategy, scores, header, status, is_fallback, has_top_k_baseline=not is_fallback
        )
        importance.update_evaluation(result.evaluation)
        return result

    def evaluate_random(self, model: Model | None) -> PortfolioResult:
        """Trade at the turnover of `model`, or else redraw a tenth of the scores on each date."""
        panel = self.panel
        rng = np.random.default_rng(self.settings.run.seed)
        draws = rng.standard_normal(panel.bar_indices.shape)
        draws[1:][rng.random(draws[1:].shape) > MAX_DROPOUT_FRACTION] = np.nan
        scores = pd.DataFrame(draws).ffill().to_numpy()
        strategy = build_score_strategy(panel, scores)
        if model:
            history = self.simulate_model(model).targets[:-1]
            scores = np.zeros(panel.bar_indices.shape)
            for index, targets in enumerate(generate_random_targets(panel, history, 1, rng)):
                scores[index, targets.codes] = targets.sizes
            strategy = build_target_strategy(scores, strategy.sizer)
        header = self.build_header(RANDOM_MODEL)
        return self.evaluate_strategy(strategy, scores, header, HoldoutStatus(is_random=True))

    def evaluate_rule(self, rule: pd.Series | pd.DataFrame, signal: str) -> PortfolioResult:
        if not isinstance(rule, pd.DataFrame):
            raise UserError("A portfolio's rule is a DataFrame of dates by codes.")
        backtest = self
        if signal == "scores":
            values = align_scores(rule, self.panel, self.settings)
            strategy = build_score_strategy(self.panel, values)
        else:
            values, drift_policies = align_weights(rule, self.panel, self.settings)
            strategy = build_target_strategy(values, size_target_weight_orders, drift_policies)
            backtest = self.adapt_to_weights(values)
        header = self.build_header(RULE_MODEL)
        is_eligible = self.panel.get_tradable_constituents(slice(None))
        is_held = is_constant_rule(values, is_eligible)
        result = backtest.evaluate_strategy(strategy, values, header, HoldoutStatus(), is_held)
        values = np.where(is_eligible, values, np.nan)
        description = self.detect_rank_lookahead(values, result)
        picks = self.convert_scores_to_picks(values) if signal == "scores" else values
        prices = self.panel.execution_prices, self.panel.closes
        result.evaluation.lookahead = description or detect_foresight(picks, *prices)
        return result

    def adapt_to_weights(self, weights: np.ndarray) -> Self:
        """Return a backtest that is long and short if any of `weights` is negative."""
        if self.settings.account.long_only or not (weights < 0).any():
            return replace(self, is_long_short=False)
        if self.is_long_short:
            return self
        # The neutral account's rules lend shares, but these weights are traded as they are.
        settings = self.settings.with_values(market_neutral=True, balance=self.panel.initial_cash)
        panel = MarketPanel.from_universe(self.price_data, self.rows, settings)
        return replace(self, panel=replace(panel, is_market_neutral=False), is_long_short=True)

    def convert_scores_to_picks(self, scores: np.ndarray) -> np.ndarray:
        """Return the side that `scores` give each code: 1, 0 or -1, or NaN without a score."""
        panel = self.panel
        if self.price_data.is_derivative:
            medians = bottleneck.nanmedian(scores, 1)[:, None] if panel.is_market_neutral else 0
            return np.sign(scores - medians)
        position_counts = panel.position_counts[:, None]
        sides = (bottleneck.nanrankdata(-scores, 1) <= position_counts).astype(float)
        if panel.is_market_neutral:
            sides -= bottleneck.nanrankdata(scores, 1) <= position_counts
        return np.where(np.isnan(scores), np.nan, sides)

    def detect_rank_lookahead(self, values: np.ndarray, result: PortfolioResult) -> str | None:
        """Describe the returns that a rule's `values` rank implausibly well, if there are any."""
        scores = values[:-1]
        returns = np.where(np.isnan(scores), np.nan, self.panel.compute_close_returns())
        daily_ics = pd.Series(compute_rank_correlations(scores, returns))
        rank_ics = {
            "the next five bars' returns": result.evaluation.rank_ic,
            "the next bar's return": float(daily_ics.mean()) if daily_ics.count() else 0.0,
        }
        target = max(rank_ics, key=lambda name: abs(rank_ics[name]))
        if (
            abs(rank_ics[target]) > MAX_PLAUSIBLE_RANK_IC
            and len(result.scores) > MIN_RANKED_SAMPLES
        ):
            return f"has a rank correlation of {rank_ics[target]:.2f} with {target}"
        return None

    def simulate_model(self, model: Model) -> SimulationLog:
        signals, _ = compute_model_signals(model, self.panel, self.rows, self.settings)
        is_fallback = model.uses_fallback(self.settings)
        strategy = build_actor_strategy(
            self.panel, signals.action_values, is_fallback, model.metadata.has_extended_features
        )
        return simulate_portfolio(self.panel, strategy)

    def compute_model_metrics(self, model: Model) -> Metrics:
        return select_first_account(self.compute_metrics(self.simulate_model(model)))

    def compute_metrics(self, simulation: SimulationLog) -> dict[str, np.ndarray]:
        return compute_portfolio_metrics(
            self.panel.dates,
            simulation.compute_ledger_columns(),
            self.benchmark_equity,
            self.panel.bars_per_year,
        )

    def evaluate_strategy(
        self,
        strategy: SignalStrategy,
        scores: np.ndarray,
        header: RunSummary,
        status: HoldoutStatus,
        is_held: bool = False,
        has_top_k_baseline: bool = False,
    ) -> PortfolioResult:
        """Trade `strategy`, its baselines and its stress tests, and evaluate its `scores`."""
        panel = self.panel
        simulation = simulate_portfolio(panel, strategy)
        scores = np.where(panel.get_tradable_constituents(slice(None)), scores, np.nan)
        returns = panel.compute_forward_returns(HORIZONS[SCORE_HORIZON_INDEX])
        returns[np.isnan(scores)] = np.nan
        ledger = simulation.build_ledger(self.benchmark_equity)
        ledger["rank_ic"] = compute_rank_correlations(scores, returns)
        ledger["benchmark_noise"] = panel.compute_idiosyncratic_variance()
        if self.is_long_short:
            totals = simulation.accounts[:, 0]
            previous_equity = get_previous_values(totals["equity"])
            ledger = ledger.assign(
                **compute_long_short_columns(totals, previous_equity, self.market_equity)
            )
        evaluation = evaluate_portfolio_ledger(ledger, panel.bars_per_year, status, is_held)
        if self.is_long_short:
            evaluation.banned_bar_count = panel.count_banned_dates() or None

        def record_variant(name: str, variant: SimulationLog) -> None:
            evaluation.variants[name] = select_first_account(self.compute_metrics(variant))
            ledger[name] = variant.accounts["equity"][:, 0]

        # Each is recorded at once, to free its memory: the first has a copy of all bars.
        record_variant(
            "costs_doubled",
            simulate_portfolio(panel, strategy, fill_panel=panel.copy_with_scaled_costs(2)),
        )
        record_variant("one_bar_late", simulate_portfolio(panel, strategy, extra_delay=1))
        if has_top_k_baseline:
            top_k_strategy = build_score_strategy(panel, scores)
            record_variant("fixed_rule", simulate_portfolio(panel, top_k_strategy))
        rng = np.random.default_rng([self.settings.run.seed, 1])
        random = simulate_random_portfolios(simulation, strategy.sizer, RANDOM_ACCOUNT_COUNT, rng)
        evaluation.random_baseline = compute_median_metrics(self.compute_metrics(random))
        for name, percentile in EQUITY_BAND_PERCENTILES.items():
            ledger[name] = np.percentile(random.accounts["equity"], percentile, axis=1)

        liquidation_dates = panel.dates[simulation.accounts["liquidated"][:, 0]]
        evaluation.liquidation_dates = [format_timestamp(date) for date in liquidation_dates]
        is_closed = simulation.accounts["closed"][:, 0]
        evaluation.closed_date = find_closing_date(ledger["date"], is_closed)
        evaluation.decile_returns = compute_decile_returns(scores, returns)
        evaluation.has_survivorship_bias = self.price_data.has_survivorship_bias
        evaluation.final_account = {"cash": float(ledger["cash"].iloc[-1])}
        record_index(self.index, evaluation, ledger, panel.initial_cash)
        fills = simulation.build_fill_table()
        round_trips = build_round_trips(panel, simulation.build_carry_table(), fills)
        names = get_company_names(self.price_data)
        return PortfolioResult(
            settings=self.settings,
            header=header,
            instrument=panel.market_data.instrument,
            evaluation=evaluation,
            full_ledger=ledger,
            fills=fills,
            scores=build_score_table(panel, scores),
            holdings=names.append_column(simulation.simulator.build_holdings_table()),
            round_trips=names.append_column(round_trips, "entry_date"),
        )


def build_score_table(panel: MarketPanel, scores: np.ndarray) -> pd.DataFrame:
    """Return the rows of scores.csv, from `scores` of shape (dates, codes)."""
    date_indices, code_indices = np.nonzero(~np.isnan(scores))
    return pd.DataFrame(
        {
            "date": panel.dates[date_indices],
            "code": pd.Categorical.from_codes(code_indices, panel.codes),
            "score": scores[date_indices, code_indices],
        }
    )


def build_round_trips(
    panel: MarketPanel, carries: pd.DataFrame, fills: pd.DataFrame
) -> pd.DataFrame:
    codes = panel.codes.tolist()
    events = pd.concat([carries, fills]).sort_values("date", kind="stable")
    closes = dict(zip(codes, panel.market_data.close[panel.bar_indices[-1]], strict=True))
    multipliers = dict(zip(codes, panel.rules["lot_multiplier"] / panel.rules["lot"], strict=True))
    return compute_round_trips(events, closes, multipliers)
