"""Benchmarks of the Q-learning, DVRL and GRU agents."""

from statistics import mean

from benchmarks.common import SYNTHETIC_FLAGS, BenchmarkRunner, compute_relative_sharpe, print_table

TASK_AGENT_FLAGS = {
    "DVRL": "--model DVRL",
    "DVRL without `observe_reward`": "--model DVRL --no_observe_reward",
    "GRU": "--model GRU",
}
TASK_SEED_COUNT = 3


def compare_trading_agents(runner: BenchmarkRunner) -> None:
    """Print the relative Sharpe ratio and speed of QLEARNING and DVRL on `trend` markets."""
    market_paths = [runner.write_market("trend", seed) for seed in range(2)]
    rows = []
    for model in ("QLEARNING", "DVRL"):
        flags = f"{SYNTHETIC_FLAGS} --model {model} --workers 1 --data"
        runs = runner.run_in_parallel(
            (f"{model}-{path.stem}", flags, path) for path in market_paths
        )
        scores = map(compute_relative_sharpe, runs, market_paths, strict=True)
        formatted_scores = " ".join(f"{score:.2f}" for score in scores)
        mean_seconds = mean(run.summary["training"]["seconds"] for run in runs)
        steps_per_second = mean(run.compute_throughput("steps") for run in runs)
        rows.append([model, f"{mean_seconds:.0f}", formatted_scores, f"{steps_per_second:,.0f}"])
    print_table(
        "Other agents on `trend`", ["Model", "Seconds", "Share, seeds 0 and 1", "Steps/s"], rows
    )


def measure_mountain_hike(runner: BenchmarkRunner) -> None:
    """Print the mean return and speed of the standard MountainHike config."""
    run = runner.run_command("hike", "--config mountain_hike")
    evaluation = run.summary["test"]
    print(
        f"\nThe standard MountainHike config scores {evaluation['mean_return']:.1f} "
        f"(standard error {evaluation['standard_error']:.1f}), "
        f"at {run.compute_throughput('steps'):,.0f} steps/s."
    )


def compare_task_agents(runner: BenchmarkRunner) -> None:
    """Print the MountainHike return and speed of each of `TASK_AGENT_FLAGS` after 45 s."""
    flags = "--config mountain_hike --workers 1 --max_seconds 45"
    runs = runner.run_in_parallel(
        (f"rival-{agent_index}-{seed}", f"{flags} {agent_flags} --seed {seed}")
        for agent_index, agent_flags in enumerate(TASK_AGENT_FLAGS.values())
        for seed in range(TASK_SEED_COUNT)
    )
    rows = []
    for agent_index, label in enumerate(TASK_AGENT_FLAGS):
        agent_runs = runs[TASK_SEED_COUNT * agent_index : TASK_SEED_COUNT * (agent_index + 1)]
        returns = [run.summary["test"]["mean_return"] for run in agent_runs]
        formatted_returns = " ".join(f"{mean_return:.1f}" for mean_return in returns)
        steps_per_second = mean(run.compute_throughput("steps") for run in agent_runs)
        rows.append(
            [label, f"**{mean(returns):.1f}**", formatted_returns, f"{steps_per_second:,.0f}"]
        )
    print_table(
        "MountainHike, 45 s on one core", ["Agent", "Mean return", "Seeds 0 to 2", "Steps/s"], rows
    )
