"""The backtest of a single code: any strategy, beside its baselines and stress tests."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from a3c_trader.backtesting.engine import LedgerChunk, run_backtest
from a3c_trader.backtesting.ledger import build_ledger, simulate_buy_and_hold, simulate_ledger
from a3c_trader.backtesting.market import CALENDAR_BARS, log_costs, validate_no_lookahead
from a3c_trader.backtesting.random_baseline import EQUITY_BAND_PERCENTILES, simulate_random_baseline
from a3c_trader.backtesting.rules import align_exposure, forward_fill
from a3c_trader.backtesting.schedule import compute_row_schedule
from a3c_trader.backtesting.single_queue import open_simulator
from a3c_trader.backtesting.strategies import (
    GreedyStrategy,
    RandomStrategy,
    ReplayStrategy,
    SingleStrategy,
    TargetWeightStrategy,
)
from a3c_trader.console import open_progress_bar
from a3c_trader.data.company_names import get_company_names
from a3c_trader.data.market_data import MarketData
from a3c_trader.data.prices import Prices
from a3c_trader.data.timestamps import estimate_bars_per_year, format_timestamp
from a3c_trader.environment import ACTION_NAMES, ActionBatch, Simulator
from a3c_trader.evaluation.feature_importance import (
    FeatureImportance,
    compute_feature_importance,
    rank_features,
)
from a3c_trader.evaluation.lookahead import MAX_ROW_COUNT, detect_lookahead
from a3c_trader.evaluation.market_index import MarketIndex, record_index
from a3c_trader.evaluation.metrics import compute_ledger_metrics, find_closing_date
from a3c_trader.evaluation.rule_lookahead import detect_foresight
from a3c_trader.evaluation.significance import HoldoutStatus
from a3c_trader.evaluation.single import (
    compute_ledger_terms,
    count_capped_fills,
    evaluate_single_ledger,
    find_freeze_date,
)
from a3c_trader.evaluation.types import Metrics, PredictionError, SingleEvaluation
from a3c_trader.pipelines.base import Backtest
from a3c_trader.report.single_result import SingleResult
from a3c_trader.report.summary import RANDOM_MODEL, RULE_MODEL, RunSummary
from a3c_trader.training.model import Model
from a3c_trader.utils import UserError

MIN_PROGRESS_BARS = 50_000  # a test of as many takes a few seconds, and shows its progress


class ModelStrategy:
    """Trades each of `models` greedily on its rows. `stack` holds the network that is in use."""

    def __init__(
        self, backtest: SingleBacktest, models: Mapping[range, Model], stack: contextlib.ExitStack
    ) -> None:
        self.backtest = backtest
        self.models = models
        self.stack = stack

    def generate_orders(self, simulator: Simulator, max_bars: int) -> ActionBatch:
        row = int(simulator["row"][0])
        rows = next(rows for rows in self.models if row in rows)
        if row == rows.start:
            self.switch_model(rows)
        return self.strategy.generate_orders(simulator, min(max_bars, rows.stop - row))

    def switch_model(self, rows: range) -> None:
        prices = self.backtest.price_data
        settings = self.backtest.settings
        self.stack.close()
        self.model = self.models[rows]
        self.features = self.model.build_market_features(prices, self.backtest.market, settings)
        policy = self.stack.enter_context(
            self.model.load_policy(prices, self.features, settings, rows)
        )
        self.strategy = GreedyStrategy(policy, self.features.is_windowed)


@dataclass(frozen=True)
class SingleBacktest(Backtest[Prices, SingleResult]):
    market: MarketData
    index: MarketIndex | None = None

    @cached_property
    def bars_per_year(self) -> float:
        first_row = max(min(self.rows.start, self.rows.stop - CALENDAR_BARS), 0)
        return estimate_bars_per_year(
            pd.DatetimeIndex(self.market.dates[first_row : self.rows.stop])
        )

    def log_costs(self) -> None:
        log_costs(self.price_data, self.market, self.settings)

    def validate_features(self) -> None:
        validate_no_lookahead(self.price_data, self.settings.inputs, self.rows)

    def evaluate_models(
        self,
        models: Mapping[range, Model],
        header: RunSummary,
        status: HoldoutStatus,
        fallback_result: SingleResult | None = None,
    ) -> SingleResult:
        with contextlib.ExitStack() as stack:
            strategy = ModelStrategy(self, models, stack)
            result = self.evaluate_strategy(strategy, header, status, fallback_result)
        errors = getattr(strategy.strategy.policy, "errors", ())
        if not fallback_result:
            result.evaluation.prediction_error = PredictionError.from_steps(errors)
        self.compute_importance(strategy, result.full_ledger).update_evaluation(result.evaluation)
        return replace(result, prediction_errors=errors)

    def compute_importance(
        self, strategy: ModelStrategy, ledger: pd.DataFrame
    ) -> FeatureImportance:
        """Return the feature importance of the last model of `strategy`, along its `ledger`."""
        settings = self.settings
        if strategy.model.uses_fallback(settings):
            return FeatureImportance({}, is_negligible=True)
        if settings.run.model == "QLEARNING":  # which reads prices, not the features
            return FeatureImportance({}, is_negligible=ledger["action"][1:].nunique() == 1)
        with strategy.model.load_agents(settings) as agents:
            build_policy = partial(strategy.model.build_ensemble_policy, agents)
            importances = compute_feature_importance(
                build_policy, strategy.features, ledger, settings.account
            )
        return rank_features(strategy.model.metadata.feature_pipeline.feature_names, importances)

    def evaluate_random(self, model: Model | None) -> SingleResult:
        strategy = RandomStrategy(np.random.default_rng(self.settings.run.seed))
        header = self.build_header(RANDOM_MODEL)
        return self.evaluate_strategy(strategy, header, HoldoutStatus(is_random=True))

    def evaluate_rule(self, rule: pd.Series | pd.DataFrame, signal: str) -> SingleResult:
        if not isinstance(rule, pd.Series):
            raise UserError(
                f"backtest takes a Model or a Series by date, not {type(rule).__name__}."
            )
        if signal != "weights":
            raise UserError(f'signal="{signal}" ranks a universe. For one code, give weights.')
        prices = self.price_data
        leverage = self.market.instrument.leverage
        weights = align_exposure(rule, prices, self.rows, leverage, self.settings)

        is_rebalance = np.ones(len(weights), bool)
        is_rebalance[self.rows.start :] = compute_row_schedule(
            prices.dates, self.rows, self.settings.execution
        )

        def delay_strategy(delay: int) -> SingleStrategy:
            # Held between rebalances, so that a change since the previous one has no band.
            delayed_weights = np.append(np.zeros(delay), weights)[: len(weights), None]
            return TargetWeightStrategy(forward_fill(delayed_weights, ~is_rebalance[:, None])[:, 0])

        header = self.build_header(RULE_MODEL)
        result = self.evaluate_strategy(
            delay_strategy(0), header, HoldoutStatus(), delay_strategy=delay_strategy
        )
        result.evaluation.lookahead = self.detect_rule_lookahead(weights)
        return result

    def detect_rule_lookahead(self, weights: np.ndarray) -> str | None:
        """Describe the returns that a rule's `weights` predict implausibly well, if any."""
        if description := detect_lookahead(weights, self.price_data.bars, self.rows):
            return description
        rows = self.rows[-MAX_ROW_COUNT:]
        columns = weights, self.market.open, self.market.close
        return detect_foresight(*(column[rows.start : rows.stop, None] for column in columns))

    def compute_model_metrics(self, model: Model) -> Metrics:
        with contextlib.ExitStack() as stack:
            return self.compute_metrics(ModelStrategy(self, {self.rows: model}, stack), self.market)

    def compute_metrics(self, strategy: SingleStrategy, market: MarketData) -> Metrics:
        settings = self.settings
        ledger = simulate_ledger(
            market, settings.account, self.rows, strategy, execution=settings.execution
        )
        return compute_ledger_metrics(ledger, self.bars_per_year, market.instrument.multiplier)

    def evaluate_strategy(
        self,
        strategy: SingleStrategy,
        header: RunSummary,
        status: HoldoutStatus,
        fallback_result: SingleResult | None = None,
        delay_strategy: Callable[[int], SingleStrategy] | None = None,
    ) -> SingleResult:
        """Trade `strategy`, its baselines and its stress tests.

        `fallback_result` supplies the random baseline. `delay_strategy` returns the strategy so
        many bars late; by default, its decisions are replayed.
        """
        market = self.market
        rows = self.rows
        account = self.settings.account
        execution = self.settings.execution
        # The random baseline's compiled code releases the GIL, so it runs beside the rest.
        with ThreadPoolExecutor(1) as pool:
            if not fallback_result:
                seed = self.settings.run.seed
                random_task = pool.submit(
                    simulate_random_baseline,
                    market,
                    account,
                    rows,
                    self.bars_per_year,
                    seed,
                    execution,
                )
            simulator = open_simulator(
                market, account, np.array([rows.start]), execution, len(rows)
            )
            chunks = list(show_progress(run_backtest(simulator, strategy, len(rows)), len(rows)))
            batches = [chunk.orders for chunk in chunks]
            ledger = build_ledger(chunks, market, account)
            benchmark_ledger = simulate_buy_and_hold(market, account, rows)
            terms = compute_ledger_terms(market, ledger)
            multiplier = market.instrument.multiplier
            evaluation = evaluate_single_ledger(
                ledger, benchmark_ledger, terms, self.bars_per_year, multiplier, status
            )
            delay_strategy = delay_strategy or partial(ReplayStrategy, batches, rows.start)
            evaluation.variants = {
                "costs_doubled": self.compute_metrics(
                    delay_strategy(0), market.copy_with_scaled_costs(2)
                ),
                "one_bar_late": self.compute_metrics(delay_strategy(1), market),
            }
        if fallback_result:
            evaluation.random_baseline = fallback_result.evaluation.random_baseline
            band = {
                name: fallback_result.diagnostics[name].to_numpy()
                for name in EQUITY_BAND_PERCENTILES
            }
        else:
            evaluation.random_baseline, band = random_task.result()
        self.add_account_details(evaluation, ledger, benchmark_ledger)
        diagnostics = pd.DataFrame(
            {"date": ledger["date"], "timing": np.pad(terms, (0, 2)), **band}
        )
        if (probabilities := join_probabilities(batches)) is not None:
            diagnostics[list(ACTION_NAMES[account.orders])] = probabilities
        record_index(self.index, evaluation, diagnostics, float(ledger["equity"].iloc[0]))
        return SingleResult(
            settings=self.settings,
            header=header,
            instrument=market.instrument,
            evaluation=evaluation,
            full_ledger=ledger,
            benchmark_ledger=benchmark_ledger,
            diagnostics=diagnostics,
            company_names=get_company_names(self.price_data),
        )

    def add_account_details(
        self, evaluation: SingleEvaluation, ledger: pd.DataFrame, benchmark_ledger: pd.DataFrame
    ) -> None:
        """Add the liquidations, the final account and the liquidity limits to `evaluation`."""
        last = ledger.iloc[-1]
        dates = ledger["date"][ledger["liquidated"]]
        evaluation.liquidation_dates = [format_timestamp(date) for date in dates]
        evaluation.closed_date = find_closing_date(ledger["date"], ledger["closed"].to_numpy())
        evaluation.final_account = {
            "cash": last["cash"],
            "position": last["position"],
            "entry_price": last["entry"],
        }
        position = last["position"] or benchmark_ledger["position"].iloc[-1]
        evaluation.frozen_since = find_freeze_date(self.market, self.rows, position)
        evaluation.capped_fill_count = count_capped_fills(self.market, ledger)


def join_probabilities(batches: Sequence[ActionBatch]) -> np.ndarray | None:
    """Return the first account's probabilities in `batches`, or None if they have none."""
    parts = [batch.probabilities[:, 0] for batch in batches if batch.probabilities is not None]
    return np.concatenate(parts).astype(float).round(6) if parts else None


def show_progress(
    chunks: Iterator[LedgerChunk[ActionBatch]], bar_count: int
) -> Iterator[LedgerChunk[ActionBatch]]:
    """Yield `chunks`, with a progress bar if their `bar_count` is large."""
    if bar_count < MIN_PROGRESS_BARS:
        yield from chunks
        return
    start_time = time.monotonic()
    done_count = next_update_count = 0
    with open_progress_bar("testing") as update:
        for chunk in chunks:
            if done_count >= next_update_count:
                next_update_count = done_count + MIN_PROGRESS_BARS // 10
                seconds = time.monotonic() - start_time
                update(done_count / bar_count, seconds, f"testing {bar_count:,} bars")
            done_count += len(chunk.accounts)
            yield chunk
