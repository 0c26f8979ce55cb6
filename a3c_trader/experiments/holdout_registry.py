"""The tests on held-out bars in one home. Each is one more chance of a false positive."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
import pandas as pd
from filelock import FileLock
from msgspec import Struct, field

from a3c_trader.data.prices import PriceData, Prices
from a3c_trader.data.symbol_matching import normalize_code
from a3c_trader.data.universe import Universe
from a3c_trader.evaluation.significance import apply_bonferroni_correction, classify_significance
from a3c_trader.evaluation.types import Evaluation, PortfolioEvaluation, Significance
from a3c_trader.report.run_directory import RunDirectory
from a3c_trader.serialization import encode_json
from a3c_trader.settings import Settings
from a3c_trader.training.model import Model
from a3c_trader.utils import UserError, resolve_latest_path, write_text

TEST_FILE = "look.json"
REGISTRY_PATH = Path("data", "looks.jsonl")
TRADING_RULES = (
    *("leverage", "long_only", "min_order", "max_order", "band"),
    *("stop_loss", "take_profit", "positions", "liquid"),
)
# Rules that enter a test's key only if they differ from these values, so that stored keys match.
OPTIONAL_TRADING_RULES = {
    "rebalance": 1,
    "max_turnover": None,
    "exclude": (),
    "min_price": None,
    "market_neutral": False,
}
OPTIONAL_PORTFOLIO_RULES = {"members_per_position": 10, "risk_aversion": 0.45}
SAMPLED_RETURN_COUNT = 32
MIN_SHARED_RETURNS = 8
MAX_AVERAGED_CODES = 200
# Above these correlations of the sampled returns, two series are the same whatever their names.
SAME_CODE_CORRELATION = 0.99
SAME_UNIVERSE_CORRELATION = 0.9
UNRELATED_CORRELATION = 0.6  # below it, they differ despite their names
READ_ERRORS = (OSError, ValueError, KeyError, TypeError, UserError)


class HoldoutOutcome(Struct, kw_only=True, omit_defaults=True):
    """The part of an evaluation from which its verdict can be derived again."""

    position_pattern: str = field(name="conduct")
    profit: float = field(name="lead")
    first_date: str = field(name="first")
    last_date: str = field(name="last")
    uncorrected_p_value: float = field(name="uncorrected_p_value")
    test_count: int = field(name="looks")
    beta: float | None = field(default=None, name="beta")
    caveats: list[str] = field(default_factory=list, name="caveats")
    network: HoldoutOutcome | None = field(default=None, name="network")
    is_network: bool = field(default=False, name="is_network")

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation) -> Self:
        test = evaluation.significance
        assert test.uncorrected_p_value is not None
        return cls(
            position_pattern=test.position_pattern,
            profit=evaluation.profit,
            first_date=test.first_date,
            last_date=test.last_date,
            uncorrected_p_value=test.uncorrected_p_value,
            test_count=test.test_count,
            beta=evaluation.beta if isinstance(evaluation, PortfolioEvaluation) else None,
            caveats=evaluation.list_caveats(),
            network=cls.from_evaluation(evaluation.network) if evaluation.network else None,
        )

    def to_significance(self, test_count: int) -> Significance:
        """Return the significance test, corrected for at least `test_count` tests."""
        test_count = max(test_count, self.test_count)
        p_value = apply_bonferroni_correction(self.uncorrected_p_value, test_count)
        return Significance(
            first_date=self.first_date,
            last_date=self.last_date,
            p_value=p_value,
            verdict=classify_significance(p_value, self.profit, self.position_pattern, False),
            position_pattern=self.position_pattern,
            uncorrected_p_value=self.uncorrected_p_value,
            test_count=test_count,
            is_random=False,
        )


class HoldoutTest(Struct, frozen=True):
    """One model, with one set of trading rules, tested on one period that it had not seen.

    Attributes:
        series_id: Shared by all tests on the same bars.
        timestamps: Of some tested bars, in seconds.
        returns: On those bars, to recognise the series by.
        is_mixed: Whether only some folds fell back, which makes the agent a second strategy.
    """

    key: str = field(name="key")
    run_name: str = field(name="run")
    model_id: str = field(name="model")
    code: str = field(name="code")
    is_portfolio: bool = field(name="is_portfolio")
    series_id: str = field(name="series")
    outcome: HoldoutOutcome = field(name="test")
    timestamps: list[int] = field(default_factory=list, name="times")
    returns: list[float] = field(default_factory=list, name="moves")
    is_mixed: bool = field(default=False, name="is_mixed")

    @property
    def keys(self) -> set[str]:
        return list_keys(self.key, self.is_mixed)

    def get_outcome(self, is_network: bool) -> HoldoutOutcome | None:
        """Return the outcome of the network behind a fallback if `is_network`, or the agent's."""
        if self.outcome.is_network == is_network:
            return self.outcome
        return self.outcome.network if is_network else None


def list_keys(key: str, is_mixed: bool) -> set[str]:
    """Return a key for each strategy that a test with this `key` covers."""
    return {key, f"{key}/mixed"} if is_mixed else {key}


def count_tests(tests: Iterable[HoldoutTest], extra_keys: Iterable[str] = ()) -> int:
    """Count the distinct strategies in `tests` and `extra_keys`."""
    return len(set(extra_keys).union(*(test.keys for test in tests)))


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def compute_test_key(model_id: str, settings: Settings, first: str, last: str) -> str:
    """Identify a test from `first` to `last`. A repeat at other costs or delays is no new test."""
    values = settings.get_values()
    rules = [values[name] for name in TRADING_RULES]
    portfolio_rules = OPTIONAL_PORTFOLIO_RULES if settings.scope.combines_codes else {}
    rules += [
        (name, values[name])
        for name, neutral_value in (OPTIONAL_TRADING_RULES | portfolio_rules).items()
        if values[name] != neutral_value
    ]
    return compute_digest(model_id, first, last, *rules)


def sample_returns(price_data: PriceData, timestamps: np.ndarray) -> np.ndarray:
    """Return the return to the close at each of `timestamps`, or NaN where there is no bar.

    For a universe it is the mean over a sample of its codes.
    """
    if isinstance(price_data, Universe):
        sample = price_data.price_series[:: len(price_data.price_series) // MAX_AVERAGED_CODES + 1]
        returns = [sample_returns(prices, timestamps) for prices in sample]
        return pd.DataFrame(returns).mean().to_numpy()
    assert isinstance(price_data, Prices)
    bar_timestamps = to_epoch_seconds(price_data.dates)
    closes = price_data.bars["close"].to_numpy()
    rows = np.searchsorted(bar_timestamps, timestamps).clip(max=len(closes) - 1)
    previous = np.where((bar_timestamps[rows] == timestamps) & (rows > 0), closes[rows - 1], 0)
    return ((closes[rows] - previous) / np.where(previous, abs(previous), np.nan)).clip(-0.2, 0.2)


def to_epoch_seconds(dates: pd.DatetimeIndex) -> np.ndarray:
    return dates.to_numpy("datetime64[s]").astype(np.int64)


@dataclass(frozen=True)
class PendingHoldoutTest:
    """A test of `models` (several in a walk-forward) on `rows`, after `previous_tests`."""

    price_data: PriceData
    rows: range
    models: Sequence[Model]
    settings: Settings
    previous_tests: Sequence[HoldoutTest]

    @property
    def model_id(self) -> str:
        return "".join(model.content_hash for model in self.models)

    @property
    def is_mixed(self) -> bool:
        return len({model.uses_fallback(self.settings) for model in self.models}) > 1

    @property
    def key(self) -> str:
        return compute_test_key(
            self.model_id, self.settings, **self.price_data.format_date_range(self.rows)
        )

    @property
    def count(self) -> int:
        """The number of tests on these bars, including this one."""
        return count_tests(self.previous_tests, list_keys(self.key, self.is_mixed))

    def write_outcome(self, evaluation: Evaluation, run: RunDirectory) -> None:
        """Record `evaluation` in `run`, which may be on another machine than the registry."""
        if evaluation.significance.p_value is None:
            return
        price_data = self.price_data
        rows = np.linspace(self.rows.start, self.rows.stop - 1, SAMPLED_RETURN_COUNT).astype(int)
        timestamps = to_epoch_seconds(price_data.dates[np.unique(rows)])
        returns = np.nan_to_num(sample_returns(price_data, timestamps)).round(5).tolist()
        new_series_id = compute_digest(normalize_code(price_data.code), returns)
        outcome = HoldoutOutcome.from_evaluation(evaluation)
        has_failed_model = any(model.metadata.failed_validation for model in self.models)
        outcome.is_network = has_failed_model and not self.settings.run.fallback
        test = HoldoutTest(
            key=self.key,
            run_name=run.name,
            model_id=self.model_id,
            code=price_data.code,
            is_portfolio=evaluation.is_portfolio,
            series_id=self.previous_tests[0].series_id if self.previous_tests else new_series_id,
            outcome=outcome,
            timestamps=timestamps.tolist(),
            returns=returns,
            is_mixed=self.is_mixed,
        )
        write_text(run.log_directory / TEST_FILE, encode_json(test))


@dataclass(frozen=True)
class HoldoutTestRegistry:
    """A home's tests, oldest first. Deleting a run does not remove its test."""

    tests: Sequence[HoldoutTest] = ()

    @classmethod
    def from_home(cls, home: Path, batch_name: str = "") -> Self:
        """Read the tests in `home`, without those of `batch_name`, whose table corrects them."""
        path = home / REGISTRY_PATH
        tests = read_registry(path) if path.exists() else collect_logged_tests(home)
        return cls([test for test in tests if not test.run_name.startswith(f"{batch_name}/")])

    @cached_property
    def samples(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distinct timestamps, each test's indices into them, and each test's returns."""
        timestamps = np.zeros((len(self.tests), SAMPLED_RETURN_COUNT), np.int64)
        returns = np.full(timestamps.shape, np.nan)
        for index, test in enumerate(self.tests):
            timestamps[index, : len(test.timestamps)] = test.timestamps
            returns[index, : len(test.returns)] = test.returns
        distinct, indices = np.unique(timestamps, return_inverse=True)
        return distinct, indices.reshape(timestamps.shape), returns

    def find_tests(self, price_data: PriceData) -> list[HoldoutTest]:
        """Return the tests on `price_data`, by comparing returns: files can be renamed."""
        if not self.tests:
            return []
        is_portfolio = isinstance(price_data, Universe)
        timestamps, indices, returns = self.samples
        pairs = np.stack([returns, sample_returns(price_data, timestamps)[indices]])
        is_shared = ~np.isnan(pairs).any(0)
        recorded, current = np.where(is_shared, pairs, 0)
        norms = np.sqrt(np.square(recorded).sum(1) * np.square(current).sum(1))
        is_comparable = (is_shared.sum(1) >= MIN_SHARED_RETURNS) & (norms > 0)
        correlations = (recorded * current).sum(1) / np.where(is_comparable, norms, np.nan)
        threshold = SAME_UNIVERSE_CORRELATION if is_portfolio else SAME_CODE_CORRELATION
        code = normalize_code(price_data.code)
        return [
            test
            for test, correlation in zip(self.tests, correlations, strict=True)
            if test.is_portfolio == is_portfolio
            and (
                correlation > threshold
                or (not correlation < UNRELATED_CORRELATION and normalize_code(test.code) == code)
            )
        ]


def parse_test(content: bytes) -> HoldoutTest:
    return msgspec.convert(json.loads(content), HoldoutTest)


def read_registry(path: Path) -> Iterator[HoldoutTest]:
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(*READ_ERRORS):  # a line that a crash truncated
            yield parse_test(line)


def read_holdout_test(run: RunDirectory) -> HoldoutTest | None:
    with contextlib.suppress(*READ_ERRORS):
        return parse_test(resolve_latest_path(run.log_directory / TEST_FILE).read_bytes())
    with contextlib.suppress(*READ_ERRORS):
        return derive_holdout_test(run)
    return None


def derive_holdout_test(run: RunDirectory) -> HoldoutTest | None:
    """Return the test in the summary of a `run` without look.json, as the library saves one."""
    summary = run.read_summary()
    evaluation = summary.evaluation
    if not evaluation or summary.paper:
        return None
    test = evaluation.significance
    if test.p_value is None or test.is_random:
        return None
    model_id = (summary.mode == "test" and summary.loaded_model) or run.name
    with contextlib.suppress(UserError):
        model_id = Model.from_directory(
            run.root_directory / "models" / model_id, run.name
        ).content_hash
    code = str(summary.code)
    return HoldoutTest(
        key=compute_test_key(model_id, run.read_settings(), test.first_date, test.last_date),
        run_name=run.name,
        model_id=model_id,
        code=code,
        is_portfolio=evaluation.is_portfolio,
        series_id=normalize_code(code),
        outcome=HoldoutOutcome.from_evaluation(evaluation),
    )


def collect_logged_tests(home: Path) -> list[HoldoutTest]:
    """Return the tests of all runs in the logs of `home`, oldest first."""
    paths = sorted(home.glob("logs/**/summary.json"), key=lambda path: path.stat().st_mtime)
    names = (path.parent.relative_to(home / "logs").as_posix() for path in paths)
    return [test for name in names if (test := read_holdout_test(RunDirectory(home, name)))]


def register_holdout_tests(run: RunDirectory) -> None:
    """Add the tests of the finished `run`, and of the runs inside it, to its home's registry."""
    path = run.root_directory / REGISTRY_PATH
    names = [
        file.parent.relative_to(run.root_directory / "logs")
        for file in run.log_directory.rglob(TEST_FILE)
    ]
    if not names:
        return
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_name(".looks.lock")):
        if not path.exists():
            return write_text(path, encode_tests(collect_logged_tests(run.root_directory)))
        tests = (
            read_holdout_test(RunDirectory(run.root_directory, name.as_posix())) for name in names
        )
        with path.open("a", encoding="utf-8") as file:
            file.write(encode_tests(filter(None, tests)))


def encode_tests(tests: Iterable[HoldoutTest]) -> str:
    """Return a line for each of `tests`. The newline comes first, to end any truncated line."""
    return "".join(f"\n{encode_json(test)}" for test in tests)
