"""Portfolio benchmarks: futures, null simulations, and scaling to marcap."""

from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd

import a3c_trader as at
from benchmarks.common import BenchmarkRunner, print_table
from benchmarks.make_universe import make_universe

SEEDS = range(3)
FUTURES_FLAGS = "--portfolio --adjusted --holdout 20100101"
PERPETUAL_OPTIONS = {
    "market": "perpetual",
    "liquid": 100,
    "holdout": "20230101",
    "slippage": 0.0005,
    "impact": 0,
}
NULL_UNIVERSE_COUNT = 100


def get_universe_directory(runner: BenchmarkRunner) -> Path:
    if not runner.real_data_directory:
        raise SystemExit("This part needs A3C_REAL_DATA, the directory that contains universes/.")
    return runner.real_data_directory / "universes"


def format_mean_and_values(values: list[float], format_spec: str) -> str:
    formatted_values = " ".join(format(value, format_spec) for value in values)
    return f"**{mean(values):{format_spec}}** ({formatted_values})"


def measure_futures(runner: BenchmarkRunner) -> None:
    """Compare the default agent with equal-risk long and momentum rules on 38 futures."""
    bars_path = get_universe_directory(runner) / "futures.parquet"
    instruments_path = get_universe_directory(runner) / "futures_instruments.csv"
    arguments = "--data", bars_path, "--instruments", instruments_path
    runs = [
        runner.run_command(f"futures-{seed}", f"{FUTURES_FLAGS} --seed {seed}", *arguments)
        for seed in SEEDS
    ]
    sharpe_ratios = [run.summary["test"]["agent"]["sharpe"] for run in runs]
    seconds = mean(run.elapsed_seconds for run in runs)
    rows = [[f"The default, in {seconds:.0f} s", format_mean_and_values(sharpe_ratios, ".2f")]]
    universe = at.load_prices(
        bars_path, portfolio=True, adjusted=True, instruments=instruments_path
    )
    closes = universe["close"].ffill()
    volatility = closes.pct_change().ewm(span=60).std() * 252**0.5
    months = volatility.index.to_period("M")
    for label, position_signs in (
        ("Always long", 1),
        ("The 12-month return's sign", np.sign(closes.diff(252))),
    ):
        # Every change of weight causes a trade, so position sizes are constant within a month.
        weights = (0.01 / volatility).groupby(months).transform("first") * position_signs
        evaluation = at.backtest(weights, universe, holdout="20100101", leverage=20).summary
        rows.append([label, f"{evaluation['agent']['sharpe']:.2f}"])
    print_table("38 futures", ["Trader", "Net Sharpe ratio"], rows)


def measure_perpetuals(runner: BenchmarkRunner) -> None:
    """Compare the default agent with a carry rule on Binance's 100 most liquid perpetuals."""
    bars_path = get_universe_directory(runner) / "perpetuals.parquet"
    flags = " ".join(f"--{name} {value}" for name, value in PERPETUAL_OPTIONS.items())
    runs = [
        runner.run_command(
            f"perpetuals-{seed}", f"--portfolio {flags} --seed {seed} --data", bars_path
        )
        for seed in SEEDS
    ]
    universe = at.load_prices(bars_path, portfolio=True, **PERPETUAL_OPTIONS)
    summaries_by_label = {
        f"The default, in {mean(run.elapsed_seconds for run in runs):.0f} s": [
            run.summary["test"] for run in runs
        ],
        "Carry": [at.backtest(build_carry_weights(universe, bars_path), universe).summary],
    }
    rows = [
        [
            label,
            *(
                format_mean_and_values([summary[name]["sharpe"] for summary in summaries], ".2f")
                for name in ("agent", "one_bar_late", "costs_doubled")
            ),
            f"{mean(summary['agent']['turnover'] for summary in summaries):.0f}",
            str(sum(len(summary["liquidations"]) for summary in summaries)),
        ]
        for label, summaries in summaries_by_label.items()
    ]
    header = ["Trader", "Sharpe ratio", "One bar late", "Costs doubled", "Turnover", "Liquidations"]
    print_table("Perpetuals", header, rows)


def build_carry_weights(universe: at.Universe, bars_path: Path) -> pd.DataFrame:
    """Return weights that are short the highest 7-day funding rates, and long the lowest.

    They are centred ranks over the volatility, with equal sides, and move 30% of the way each day.
    """
    closes = universe["close"]
    rates = pd.read_parquet(bars_path).pivot(index="date", columns="code", values="funding")
    rates = rates.reindex_like(closes).rolling(7, min_periods=1).mean().where(universe.membership)
    ranks = rates.rank(axis=1, ascending=False)
    sizes = (
        ranks.sub(ranks.mean(axis=1), axis=0)
        / closes.pct_change().ewm(span=60, min_periods=20).std()
    )
    long_side, short_side = (
        side.div(side.sum(axis=1), axis=0).fillna(0) for side in (sizes.clip(0), (-sizes).clip(0))
    )
    return ((long_side - short_side) / 2).ewm(alpha=0.3).mean()


def generate_rule_weights(
    closes: pd.DataFrame, is_constituent: pd.DataFrame
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the label and weights of each rule that holds five constituents, ranked on `closes`."""
    returns = closes.pct_change(fill_method=None)
    scores_by_label = {
        "The highest betas": returns.expanding(20).cov(returns.mean(axis=1)),
        "Last month's winners": closes.pct_change(21, fill_method=None),
        "Yesterday's losers": -returns,
    }
    for label, scores in scores_by_label.items():
        yield label, (scores.where(is_constituent).rank(axis=1, ascending=False) <= 5) / 5


def measure_false_positive_rate(_runner: BenchmarkRunner) -> None:
    """Print how often each strategy is significant on universes with no signal and no costs."""
    zero_cost_flags = {"fee": 0, "slippage": 0, "balance": 1e9, "holdout": 0.4}
    outcomes_by_label: dict[str, list[bool]] = {}
    for seed in range(NULL_UNIVERSE_COUNT):
        universe = at.load_prices(
            make_universe(30, 750, seed, drift=0.002, churn=0.3), portfolio=True
        )
        strategies: dict[str, pd.DataFrame | at.Model] = dict(
            generate_rule_weights(universe["close"], universe.membership)
        )
        strategies["DNN"] = at.train(
            universe, model="DNN", steps=100_000, workers=1, **zero_cost_flags
        )
        for label, strategy in strategies.items():
            evaluation = at.backtest(strategy, universe, **zero_cost_flags).summary
            outcomes_by_label.setdefault(label, []).append(evaluation["verdict"] == "skill")
    rows = [[label, f"{mean(outcomes):.0%}"] for label, outcomes in outcomes_by_label.items()]
    print_table("Fair universes", ["Trader", "Called `skill`"], rows)


def measure_universe_scaling(runner: BenchmarkRunner) -> None:
    """Print the time and memory of the default command on three sizes of synthetic universe."""
    rows = []
    for code_count, date_count in ((1250, 1975), (2500, 3950), (5000, 7900)):
        bars_path = runner.root_directory / f"market-{code_count}.parquet"
        if not bars_path.exists():
            bars = make_universe(code_count, date_count, edge=0.05, drift=0.0002, churn=0.9)
            bars.sort_values("date", kind="stable").to_parquet(bars_path)
        runner.clear_data_cache()
        run = runner.run_command(bars_path.stem, "--portfolio --adjusted --data", bars_path)
        log_lines = (run.log_directory / "run.log").read_text(encoding="utf-8").splitlines()
        load_message = next(line for line in log_lines if " codes and " in line)
        # The cache file is written when the command exits.
        cache_path = runner.root_directory / f"{bars_path.stem}.json"
        start_time = pd.Timestamp.fromtimestamp(cache_path.stat().st_mtime - run.elapsed_seconds)
        load_seconds = (pd.Timestamp(load_message[:19]) - start_time).total_seconds()
        formatted_row_count = load_message.split(" codes and ")[1].split()[0]
        rows.append(
            [
                f"{code_count:,}",
                formatted_row_count,
                f"{load_seconds:.0f}",
                f"{run.elapsed_seconds:.0f}",
                f"{run.peak_total_mb:,.0f}",
            ]
        )
    print_table("Whole markets", ["Codes", "Rows", "Seconds to load", "Seconds in all", "MB"], rows)
