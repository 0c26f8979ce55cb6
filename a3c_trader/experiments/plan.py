"""The expansion of a command's settings into one run for each code and seed."""

from collections import Counter
from pathlib import Path

from a3c_trader.data.prices import list_code_sources
from a3c_trader.data.universe_sources import get_universe_name
from a3c_trader.settings import Settings
from a3c_trader.settings.modes import MODES
from a3c_trader.utils import UserError, decode_surrogates, sanitize_file_name

MAX_BATCH_RUNS = 20_000


def validate_plan(settings: Settings) -> None:
    """Raise UserError if the mode does not support --pool, or two codes map to one directory."""
    if settings.experiment.pool and not settings.mode.supports_pool:
        mode_names = ", ".join(name for name, mode in MODES.items() if mode.supports_pool)
        raise UserError(f"--pool works with {mode_names}. Omit it for --mode {settings.run.mode}.")
    if settings.scope.combines_codes:
        return
    code_counts = Counter(
        sanitize_file_name(code).casefold() for code, _ in list_code_sources(settings)
    )
    ((directory_name, code_count),) = code_counts.most_common(1)
    if code_count > 1:
        raise UserError(
            f"Two codes would share the directory {directory_name}. Give each code once."
        )


def plan_runs(settings: Settings) -> dict[str, Settings]:
    """Return the settings of each run, by the name of its subdirectory in the batch."""
    sources: dict[str, dict[str, tuple[str, ...]]] = {}
    if settings.scope.combines_codes:
        sources[sanitize_file_name(get_universe_name(settings) or "portfolio")] = {}
    elif settings.task.name or settings.experiment.pool:
        name = decode_surrogates(Path(settings.task.name or "pool").name)
        sources[sanitize_file_name(name)] = {}
    else:
        for code, file in list_code_sources(settings):
            code_values = {"code": (code,)} if settings.source.code else {}
            sources[sanitize_file_name(code)] = code_values | ({"data": (file,)} if file else {})
    seed_count = settings.experiment.seeds
    run_count = len(sources) * seed_count
    if run_count > MAX_BATCH_RUNS:
        raise UserError(
            f"A batch holds at most {MAX_BATCH_RUNS:,} runs, not {run_count:,}. Split it."
        )
    single_run_values: dict[str, object] = {
        "seeds": 1,
        "jobs": 1,
        "resume": False,
        "cluster": None,
        "stop_file": None,
    }
    if settings.run.mode == "predict" and len(sources) > 1:
        single_run_values |= allocate_cash(settings, len(sources))
    plan = {}
    for name, source_values in sources.items():
        for seed in range(settings.run.seed, settings.run.seed + seed_count):
            directory_name = f"{name}-seed{seed}" if seed_count > 1 else name
            plan[directory_name] = settings.with_values(
                **source_values, **single_run_values, seed=seed
            )
    return plan


def allocate_cash(settings: Settings, code_count: int) -> dict[str, float]:
    """Return the `cash` setting of each of `code_count` runs, so no cash is spent twice.

    Raise UserError for --position or --entry_price, because every run would sell that position.
    """
    holding = settings.holding
    if holding.position or holding.entry_price is not None:
        raise UserError("--position applies to one code. For several, use a --holdings file.")
    cash = settings.account.balance if holding.cash is None else holding.cash
    return {} if cash is None else {"cash": cash / code_count}
