"""Print the tables of docs/benchmarks.md. Run it on an otherwise idle machine."""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    ablation,
    fair_games,
    faulty_universes,
    futures_ablation,
    learning,
    long_short,
    other_agents,
    portfolios,
    real_prices,
    routines,
    speed,
    stock_markets,
    whole_market,
)
from benchmarks.common import BenchmarkRunner

PARTS: dict[str, Callable[[BenchmarkRunner], None]] = {
    "training": speed.measure_training_speed,
    "commands": speed.measure_commands,
    "library": speed.measure_library_calls,
    "batch": speed.measure_batch,
    "memory": speed.measure_training_memory,
    "planted": learning.measure_default_settings,
    "reward": learning.measure_reward_objective,
    "faint": learning.measure_weak_signals,
    "varied": learning.measure_variants,
    "lasso": learning.measure_lasso_baseline,
    "peer": learning.measure_recurrent_ppo_baseline,
    "noise": learning.count_false_positives,
    "calibration": fair_games.measure_calibration,
    "search": routines.measure_search,
    "search_noise": routines.count_search_false_positives,
    "morning": routines.time_paper_sessions,
    "ablation": ablation.ablate_settings,
    "long_ablation": ablation.ablate_anchoring,
    "special_defaults": ablation.ablate_model_defaults,
    "real": real_prices.measure_separate_models,
    "real_pooled": real_prices.measure_pooled_models,
    "traders": other_agents.compare_trading_agents,
    "hike": other_agents.measure_mountain_hike,
    "rivals": other_agents.compare_task_agents,
    "stocks": stock_markets.measure_stock_markets,
    "korea": stock_markets.measure_korean_accounts,
    "networks": stock_markets.compare_portfolio_networks,
    "futures": portfolios.measure_futures,
    "futures_ablation": futures_ablation.ablate_deepm_ideas,
    "perpetuals": portfolios.measure_perpetuals,
    "fair_universes": portfolios.measure_false_positive_rate,
    "faulty_universes": faulty_universes.measure_faulty_universes,
    "long_short": long_short.measure_long_short,
    "whole_market": portfolios.measure_universe_scaling,
    "marcap_morning": whole_market.time_marcap_mornings,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {' '.join(PARTS)} (default: all)")
    parser.add_argument("--peer", help="the Python of an environment with Stable-Baselines3")
    parser.add_argument("--qlib", help="the Python of an environment with Qlib")
    parser.add_argument("--keep", type=Path, help="a directory in which to cache and reuse runs")
    args = parser.parse_args()
    if unknown_parts := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {' '.join(unknown_parts)}")
    real_data_directory = os.environ.get("A3C_REAL_DATA")
    with tempfile.TemporaryDirectory() as temporary_directory:
        runner = BenchmarkRunner(
            root_directory=args.keep or Path(temporary_directory),
            sb3_python=args.peer,
            real_data_directory=Path(real_data_directory) if real_data_directory else None,
            qlib_python=args.qlib,
        )
        runner.root_directory.mkdir(parents=True, exist_ok=True)
        for part_name in args.parts or PARTS:
            PARTS[part_name](runner)


if __name__ == "__main__":
    main()
