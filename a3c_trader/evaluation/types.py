"""The typed evaluation of a backtest, which is `test` in summary.json."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

import msgspec
import numpy as np
from msgspec import UNSET, Struct, UnsetType, field

from a3c_trader.serialization import JsonObject, to_json_object

SIGNIFICANCE_LEVEL = 0.05
SKILL = "skill"
NO_EVIDENCE = "no evidence"
IN_SAMPLE = "in-sample only"
# Position patterns.
NEVER_TRADED = "never traded"
HELD = "held"
ONE_SIDED = "one side"
TRADED = "traded"
STRESS_LABELS = {"costs_doubled": "Costs doubled", "one_bar_late": "One bar late"}
VARIANT_LABELS = STRESS_LABELS | {"fixed_rule": "Its scores, by a fixed rule"}
# These describe the tested bars, so `network` does not repeat them.
SHARED_KEYS = (
    *("buy_and_hold", "benchmark", "market", "index", "index_name"),
    *("bars_per_year", "multiplier", "survivors"),
)
ZERO_METRICS = dict.fromkeys(
    ("return", "annual_return", "volatility", "sharpe", "sortino", "max_drawdown"), 0.0
)
# A paper account has no metrics in its first days. These stand in, and are not serialized.
EMPTY_PERFORMANCE: JsonObject = {
    "bars_per_year": 0.0,
    "agent": ZERO_METRICS,
    "benchmark": ZERO_METRICS,
    "difference": {"sharpe": 0.0, "sharpe_interval": []},
}


class Metrics(Struct, kw_only=True, omit_defaults=True):
    """The performance of one account, or the median of `count` accounts."""

    total_return: float = field(name="return")
    annual_return: float = field(name="annual_return")
    volatility: float = field(name="volatility")
    sharpe: float = field(name="sharpe")
    sortino: float = field(name="sortino")
    max_drawdown: float = field(name="max_drawdown")
    trade_count: int | float | None = field(default=None, name="trades")
    turnover: float | None = field(default=None, name="turnover")
    exposure: float | None = field(default=None, name="exposure")
    win_rate: float | None = field(default=None, name="win_rate")
    costs: float | None = field(default=None, name="costs")
    excess_return: float | None = field(default=None, name="excess_return")
    information_ratio: float | None = field(default=None, name="information_ratio")
    sharpe_interval: list[float] = field(default_factory=list, name="sharpe_interval")
    account_count: int | None = field(default=None, name="count")

    @classmethod
    def from_values(cls, values: Mapping[str, float]) -> Self:
        """Build it from `values`, which are keyed by the serialized names."""
        return msgspec.convert(values, cls)


def compute_excess_profit(metrics: Metrics, benchmark: Metrics) -> float:
    """Return the lesser of the mean and the compounded return of `metrics` above `benchmark`."""
    return min(metrics.excess_return or 0.0, metrics.total_return - benchmark.total_return)


class SharpeDifference(Struct, frozen=True):
    """The account's Sharpe ratio minus the benchmark's, with its 95% interval."""

    sharpe: float = field(name="sharpe")
    interval: list[float] = field(name="sharpe_interval")


class Contributions(Struct, frozen=True):
    """The parts of an account's annualised mean return, which add up to it.

    `long` and `short` are price changes and dividends. `costs` are those of trades and rolls.
    """

    long: float = field(name="long")
    short: float = field(name="short")
    funding: float = field(name="funding")
    borrowing: float = field(name="borrowing")
    costs: float = field(name="costs")


class Significance(Struct, frozen=True, kw_only=True):
    """The significance test of the bars from `first_date` to `last_date`.

    `p_value` is `uncorrected_p_value` times `test_count`. Both are None for in-sample bars.
    """

    first_date: str = field(name="first")
    last_date: str = field(name="last")
    p_value: float | None = field(name="p_value")
    verdict: str = field(name="verdict")
    position_pattern: str = field(name="conduct")
    uncorrected_p_value: float | None = field(name="uncorrected_p_value")
    test_count: int = field(name="looks")
    is_random: bool = field(name="at_random")

    @property
    def period(self) -> str:
        return f"{self.first_date} to {self.last_date}"


class PredictionError(Struct, frozen=True):
    """The mean squared error in predicting the next observation, and that of repeating the last."""

    model: float = field(name="model")
    naive: float = field(name="naive")

    @classmethod
    def from_steps(cls, errors: Sequence[tuple[float, float]]) -> Self | None:
        """Return the mean of the model's and the naive `errors`, or None if there are none."""
        return cls(*np.mean(errors, 0).tolist()) if errors else None


class Evaluation(Struct, kw_only=True, omit_defaults=True):
    """An account's metrics beside its baselines, and its significance test.

    Attributes:
        kind: Its tag, which is `test_kind` in summary.json.
        is_portfolio: Whether the test is of alpha over a benchmark, and not of timing.
        benchmark_label: The benchmark's name in plots and tables.
        index: The metrics of `index_name`, which a user could have held instead.
        market: The metrics of the long benchmark, if the account may sell short. `benchmark` is
            then cash, and `contributions` is set.
        random_baseline: The median of the random accounts.
        variants: The stress tests and the top-k baseline, by the keys of `VARIANT_LABELS`.
        parent_metrics: Those of an update's parent, on the same bars.
        closed_date: The date on which the account reached its loss limit, and stopped trading.
        lookahead: A description of the look-ahead bias found in a user's rule.
        network: The trained network's evaluation, if the agent fell back to the baseline policy.
    """

    kind: ClassVar[str]
    is_portfolio: ClassVar[bool] = False
    benchmark_label: ClassVar[str] = "Benchmark"

    significance: Significance = field(name="significance")
    bars_per_year: float = field(name="bars_per_year")
    metrics: Metrics = field(name="agent")
    benchmark: Metrics = field(name="benchmark")
    difference: SharpeDifference = field(name="difference")
    index: Metrics | None = field(default=None, name="index")
    index_name: str | None = field(default=None, name="index_name")
    market: Metrics | None = field(default=None, name="market")
    contributions: Contributions | None = field(default=None, name="contributions")
    random_baseline: Metrics | None = field(default=None, name="monkeys")
    variants: dict[str, Metrics] = field(default_factory=dict, name="variants")
    parent_metrics: Metrics | None = field(default=None, name="before")
    liquidation_dates: list[str] | None = field(default=None, name="liquidations")
    closed_date: str | None = field(default=None, name="closed_on")
    final_account: dict[str, float] | None = field(default=None, name="account")
    feature_importance: dict[str, float] | None = field(default=None, name="reliance")
    ignores_features: bool | None = field(default=None, name="ignores_chart")
    lookahead: str | UnsetType | None = field(default=UNSET, name="leak")
    network: Evaluation | None = field(default=None, name="network")

    @property
    def profit(self) -> float:
        """The return that must be positive for the verdict SKILL."""
        return self.metrics.total_return

    @property
    def index_label(self) -> str:
        return f"Index ({self.index_name})"

    def list_caveats(self) -> list[str]:
        """Return the keys of the stress tests that undo a profit, and "index" if it earned more.

        A portfolio has two profits to lose: its return, and its excess over the benchmark.
        """

        def detect_profits(metrics: Metrics) -> np.ndarray:
            excess = compute_excess_profit(metrics, self.benchmark) if self.is_portfolio else 0
            return np.array([metrics.total_return, excess]) > 0

        has_profit = detect_profits(self.metrics)
        caveats = [
            name
            for name in STRESS_LABELS
            if name in self.variants and (has_profit & ~detect_profits(self.variants[name])).any()
        ]
        trails_index = self.index and self.metrics.total_return < self.index.total_return
        return [*caveats, "index"] if trails_index else caveats

    @property
    def has_metrics(self) -> bool:
        return self.bars_per_year > 0

    @property
    def is_too_early(self) -> bool:
        """Whether too few bars have been recorded for a test."""
        return False

    def to_summary(self) -> JsonObject:
        """Return it with the documented keys, where the nested groups are flattened."""
        fields = to_json_object(msgspec.structs.replace(self, network=None))
        fields = fields.pop("significance") | fields.pop("variants", {}) | fields
        if self.network:
            network = {k: v for k, v in self.network.to_summary().items() if k not in SHARED_KEYS}
            fields["network"] = network.pop("agent") | network
        return fields

    @classmethod
    def from_summary(cls, fields: JsonObject) -> Self:
        """Return the evaluation whose `to_summary` is `fields`."""
        variants = {name: fields[name] for name in VARIANT_LABELS if name in fields}
        groups = {"significance": fields, "variants": variants, "network": None}
        evaluation = msgspec.convert(fields | groups, cls)
        if network := fields.get("network"):
            shared = {name: fields[name] for name in SHARED_KEYS if name in fields}
            evaluation.network = cls.from_summary(shared | network | {"agent": network})
        return evaluation


class SingleEvaluation(Evaluation, kw_only=True):
    """The evaluation of one code, whose benchmark is buy-and-hold."""

    kind = "single"
    benchmark_label = "Buy and hold"

    benchmark: Metrics = field(name="buy_and_hold")
    multiplier: float = field(name="multiplier")
    frozen_since: str | UnsetType | None = field(default=UNSET, name="frozen_since")
    capped_fill_count: int | None = field(default=None, name="capped_fills")
    prediction_error: PredictionError | None = field(default=None, name="prediction_error")


class PortfolioEvaluation(Evaluation, kw_only=True):
    """The evaluation of a portfolio, whose benchmark holds all constituents, or cash."""

    kind = "portfolio"
    is_portfolio = True

    rank_ic: float = field(name="rank_ic")
    excess_return: float = field(name="excess_return")
    information_ratio: float = field(name="information_ratio")
    alpha: float = field(name="alpha")
    beta: float = field(name="beta")
    decile_returns: list[float] = field(default_factory=list, name="deciles")
    banned_bar_count: int | None = field(default=None, name="banned_bars")
    has_survivorship_bias: bool | None = field(default=None, name="survivors")

    @property
    def profit(self) -> float:
        return compute_excess_profit(self.metrics, self.benchmark)


class PaperEvaluation(Evaluation, kw_only=True):
    """The running evaluation of a paper account. Only `counted_bar_count` bars are tested."""

    kind = "paper_single"

    counted_bar_count: int = field(name="counted_bars")
    has_too_few_bars: bool = field(name="too_early")
    counted_profit: float | None = field(default=None, name="lead")
    excess_return: float | None = field(default=None, name="excess_return")
    information_ratio: float | None = field(default=None, name="information_ratio")
    alpha: float | None = field(default=None, name="alpha")
    beta: float | None = field(default=None, name="beta")

    @property
    def profit(self) -> float:
        return self.counted_profit or 0.0

    @property
    def is_too_early(self) -> bool:
        return self.has_too_few_bars

    def to_summary(self) -> JsonObject:
        omitted = () if self.has_metrics else EMPTY_PERFORMANCE
        return {k: v for k, v in super().to_summary().items() if k not in omitted}

    @classmethod
    def from_summary(cls, fields: JsonObject) -> Self:
        return super().from_summary(EMPTY_PERFORMANCE | fields)


class PortfolioPaperEvaluation(PaperEvaluation, kw_only=True):
    kind = "paper_portfolio"
    is_portfolio = True


class TaskEvaluation(Struct, frozen=True):
    """The mean return over `episode_count` test episodes of a Gymnasium task."""

    kind: ClassVar[str] = "task"

    episode_count: int = field(name="episodes")
    mean_return: float = field(name="mean_return")
    standard_error: float = field(name="standard_error")


EVALUATION_TYPES: dict[str, type[Evaluation]] = {
    evaluation_type.kind: evaluation_type
    for evaluation_type in (
        SingleEvaluation,
        PortfolioEvaluation,
        PaperEvaluation,
        PortfolioPaperEvaluation,
    )
}
