"""The features, targets, validation and refit of a portfolio's training."""

import shutil

import numpy as np
import pandas as pd
import pytest

import a3c_trader as at
from a3c_trader.agents.panel import HORIZONS, INPUT_RESOLUTION
from a3c_trader.agents.switching import SwitchingProblem, compute_switching_losses
from a3c_trader.learner import Checkpoint
from a3c_trader.networks import tf
from a3c_trader.preprocessing import list_feature_names, list_portfolio_feature_names
from a3c_trader.settings import Settings
from a3c_trader.training.extended_features import (
    compute_extended_features,
    list_extended_feature_names,
)
from a3c_trader.training.panel_dataset import PanelDataset
from a3c_trader.training.portfolio_datasets import build_portfolio_spec
from a3c_trader.training.portfolio_validation import (
    COST_MULTIPLIERS,
    VALIDATION_COST_FACTOR,
    estimate_signal_fraction,
    select_cost_multiplier,
)
from a3c_trader.training.splits import DataSplit, split_folds
from a3c_trader.training.validation import CheckpointSelector, Score
from benchmarks.make_universe import make_universe
from tests.helpers import ROOT, resolve_universe_call

OPTIONS = {"portfolio": True, "workers": 1, "steps": 300_000, "holdout": 0.25}
SPLIT = DataSplit(range(80, 200), range(200, 240), range(240, 300))


def make_stock_bars(bar_count=300):
    table = make_universe(1, bar_count, churn=0).drop(columns="code").set_index("date")
    return table.assign(traded=table.volume)


def compute_feature_table(bars):
    features = compute_extended_features(bars, np.arange(len(bars)), True)
    return pd.DataFrame(features.T, columns=list_extended_feature_names(True))


def test_extended_features_match_their_definitions():
    bars = make_stock_bars()
    returns = np.log(bars.close).diff()
    log_volume = np.log(bars.volume)
    mean_range = np.log(bars.high / bars.low)[-20:].mean() + 0.001
    last = bars.iloc[-1]
    expected = {
        "overnight20": np.log(bars.open / bars.close.shift())[-20:].mean(),
        "intraday250": np.log(bars.close / bars.open)[-250:].mean(),
        "upper_wick1": np.log(last.high / max(last.open, last.close)) / mean_range,
        "return_lag4": returns.iloc[-5],
        "volatility5": np.log((returns[-5:] ** 2).mean() ** 0.5 + 0.001),
        "min_return20": returns[-20:].min(),
        "skew60": (returns[-60:] ** 3).mean() / (returns[-60:] ** 2).mean() ** 1.5,
        "year_high": np.log(last.close / bars.high[-250:].max()),
        "momentum12_1": np.log(bars.close.iloc[-21] / bars.close.iloc[-251]),
        "illiquidity20": np.log((returns.abs() + 0.001) / (bars.volume * bars.close))[-20:].mean(),
        "price_volume60": np.log(bars.close)[-60:].corr(log_volume[-60:]),
        "volume5_20": log_volume[-5:].mean() - log_volume[-20:].mean(),
        "volume_std60": log_volume[-60:].std(ddof=0),
        "vwap20": np.log(last.close / np.average(bars.close[-20:], weights=bars.volume[-20:])),
    }
    actual = compute_feature_table(bars).iloc[-1]
    assert actual[list(expected)].to_dict() == pytest.approx(expected, rel=1e-3)


def test_extended_features_ignore_later_bars_and_the_scale_of_adjusted_prices():
    bars = make_stock_bars()
    rescaled = bars[:200] * [0.1, 0.1, 0.1, 0.1, 3, 10]
    pd.testing.assert_frame_equal(
        compute_feature_table(rescaled), compute_feature_table(bars)[:200], atol=1e-4
    )


def test_extended_features_are_never_infinite_without_trades_or_after_a_bankruptcy():
    bars = make_stock_bars()
    bars.iloc[100:130, 4:] = 0
    bars.iloc[-1, :4] = 0
    features = compute_feature_table(bars)
    assert not np.isinf(features).any(axis=None)
    assert features.vwap20[119:130].isna().all()
    assert features.vwap20[130:-1].notna().all()


def test_portfolio_defaults_to_dnn_and_single_codes_do_not():
    assert Settings.from_values({"portfolio": True}).run.model == "DNN"
    assert Settings.from_values({"portfolio": True, "model": "LSTMDNN"}).learner.segments == 256
    assert Settings.from_values({}).run.model == "LSTMDNN"


@pytest.mark.parametrize("delay", [0, 2])
def test_targets_are_standardized_returns_from_the_delayed_fill(delay):
    table = make_universe(20, 300, churn=0)
    settings, universe = resolve_universe_call(table, delay=delay)
    dataset = PanelDataset.from_universe(universe, range(100, 300), settings, (), training_stop=300)
    samples = dataset.select_samples(range(150, 151))
    opens = table.pivot(index="date", columns="code", values="open").to_numpy()
    returns = opens[151 + delay + np.array(HORIZONS)].T / opens[151 + delay, :, None] - 1
    np.testing.assert_allclose(dataset.returns[samples], returns, atol=1e-6)
    z_scores = ((returns - returns.mean(0)) / returns.std(0)).clip(-3, 3)
    actual = dataset.standardize_returns()[samples]
    np.testing.assert_allclose(actual, z_scores - z_scores.mean(0), atol=1e-4)


def test_training_reads_no_validation_bar_and_the_refit_no_held_out_bar():
    table = make_universe(12, 300, churn=0)

    def build_arrays(first_changed_row):
        is_changed = table.date >= table.date.unique()[first_changed_row]
        changed = table.copy()
        scales = np.random.default_rng(0).uniform(0.95, 1.05, (is_changed.sum(), 1))
        changed.loc[is_changed, ["open", "high", "low", "close", "volume"]] *= scales
        settings, universe = resolve_universe_call(changed, delay=1)
        spec = build_portfolio_spec(universe, SPLIT, settings)
        refit_spec = spec.build_refit_spec(at.Model(spec.metadata, {}))
        assert refit_spec.last_date == f"{universe.dates[239]:%Y-%m-%d}"
        arrays = []
        for data in (spec.training_data, refit_spec.training_data):
            samples = np.concatenate([*data.membership_intervals])
            arrays.append(np.c_[data.inputs.build_inputs(samples), data.targets.array[samples]])
        return arrays

    training, refit = build_arrays(299)
    assert len(refit) == len(training) + 12 * 40
    np.testing.assert_array_equal(build_arrays(200)[0], training)
    np.testing.assert_array_equal(build_arrays(240)[1], refit)
    assert not np.array_equal(build_arrays(239)[1], refit, equal_nan=True)


def test_inputs_include_the_24_features_and_survive_quantization():
    settings, universe = resolve_universe_call(make_universe(12, 300))
    spec = build_portfolio_spec(universe, SPLIT, settings)
    names = [*list_portfolio_feature_names(), *list_extended_feature_names(False)] * 2
    input_names = [names[index] for index in spec.metadata.feature_indices]
    assert input_names[:24] == list_feature_names()
    assert set(input_names) == set(names)
    dataset = PanelDataset.from_universe(
        universe, range(80, 240), settings, (), has_extended_features=True
    )
    panel = dataset.build_panel(spec.metadata.scaler, spec.metadata.feature_indices)
    samples = dataset.select_samples(SPLIT.validation)
    errors = spec.training_data.inputs.build_inputs(samples) - panel.build_inputs(samples)
    assert abs(errors).max() <= INPUT_RESOLUTION / 2 + 1e-6


@pytest.mark.parametrize("order_probability", [1.0, 0.2])
def test_position_lasts_until_the_next_rebalance(order_probability):
    """A long position earns 1 a bar, and the policy takes either side with equal probability."""
    side_returns = tf.constant([[[1.0, 0.0]]] * 2)
    problem = SwitchingProblem(side_returns, 0.0, tf.zeros((1, 2, 2)), order_probability, 1.0, 0.5)
    zeros = tf.zeros((3, 1, 2))
    transitions, metrics = compute_switching_losses(problem, zeros, zeros, tf.ones((1, 1)))
    keep_probability = 1 - order_probability
    expected = keep_probability * np.eye(2) + order_probability / 2
    np.testing.assert_allclose(transitions[0, 0], expected, rtol=1e-6)
    advantages = np.array([1 + 0.5 * keep_probability, 1])  # of a long position, on each bar
    assert float(metrics["actor_loss"]) == pytest.approx(np.mean(advantages**2) / 4)


def test_checkpoints_are_selected_by_net_score():
    selector = CheckpointSelector()
    checkpoint = Checkpoint.from_weights(np.zeros(1))
    for step_count, (correlation, net_value) in enumerate([(0.05, 2.0), (0.04, 1.4), (0.09, 1.2)]):
        selector.add_checkpoint(
            checkpoint, step_count, Score(correlation, 0.01, Score(net_value, 0.7))
        )
    assert selector.selected_steps == 1


@pytest.mark.parametrize(
    ("standard_error", "expected"),
    [(0.0, 6.0), (3**-0.5, 3.0), (3**0.5, 1.5 * 4**0.1), (100.0, 1.5)],
)
def test_cost_multiplier_is_shrunk_toward_the_prior_by_its_standard_error(standard_error, expected):
    # The scores peak at 6 with a curvature of 1, so the prior's weight is w / (1 + w).
    scores = [Score(-(np.log(factor / 6) ** 2), standard_error) for factor in COST_MULTIPLIERS]
    assert select_cost_multiplier(scores, 1.5) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("correlation", "expected"), [(0.15, 0.99), (0.03, 0.75), (0.015, 0.1), (-0.2, 0.1)]
)
def test_weak_evidence_shrinks_the_forecasts(correlation, expected):
    assert estimate_signal_fraction(Score(correlation, 0.01)) == pytest.approx(expected)


def test_cost_multiplier_ignores_one_lucky_backtest():
    scores = [Score(ratio, 0.58) for ratio in (1.3, 1.3, 1.4, 1.3, 1.0, 1.0, 1.6)]
    assert 1.2 < select_cost_multiplier(scores, 1.5) < 1.8


def test_of_policies_that_are_level_at_their_real_costs_a_slower_one_is_selected():
    # The costs are one unit of the ratio at the multiplier 1, and fall in inverse proportion.
    surcharges = (VALIDATION_COST_FACTOR - 1) / np.array(COST_MULTIPLIERS)
    assert select_cost_multiplier([Score(1 - cost, 0.58) for cost in surcharges], 1.5) > 1.6


def test_later_folds_validate_only_on_bars_that_their_parent_has_not_learned():
    settings, universe = resolve_universe_call(make_universe(5, 1000), holdout=0.3, folds=3)
    first, second, third = split_folds(universe, settings)
    assert first.validation == range(595, 700)
    assert (second.validation, third.validation) == (first.held_out, second.held_out)


@pytest.mark.slow
def test_tested_model_has_learned_through_the_validation_bars():
    table = make_universe(40, 900, edge=0.3, churn=0)
    model = at.train(table, **OPTIONS)
    last_in_sample_date = f"{table.date.unique()[674]:%Y-%m-%d}"
    assert model.training.last_date == last_in_sample_date
    assert model.metadata.cutoffs.trained_until == last_in_sample_date
    assert model.training.validation_score > 3 * model.training.validation_error
    assert at.backtest(model, table).summary["first"] > last_in_sample_date


@pytest.mark.slow
def test_delayed_agent_ignores_an_edge_that_is_gone_by_its_fill():
    table = make_universe(40, 900, edge=0.3, churn=0)  # the signal lasts three bars
    summaries = [
        at.backtest(at.train(table, **OPTIONS, delay=delay), table).summary for delay in (1, 3)
    ]
    assert [summary["verdict"] for summary in summaries] == ["skill", "no evidence"]
    assert summaries[0]["agent"]["turnover"] > 5 * summaries[1]["agent"]["turnover"]


@pytest.mark.slow
def test_walk_forward_folds_continue_from_the_previous_weights(cli, tmp_path):
    make_universe(30, 700, edge=0.3).to_parquet(path := tmp_path / "shares.parquet")
    flags = "--portfolio --workers 1 --steps 100000 --mode walkforward --folds 2 --holdout 0.3"
    run = cli(f"{flags} --data", path, name="folds")
    first, second = (at.load_model(tmp_path / "models/folds" / name) for name in ("fold1", "fold2"))
    assert second.metadata.scaler == first.metadata.scaler
    assert second.checkpoints[0].update_count > first.checkpoints[0].update_count
    assert second.training.last_date == run.summary["folds"][0]["held_out"]["last"]


@pytest.mark.parametrize(
    ("constituent_count", "flags", "expected"),
    [
        (2, {}, 1),
        (100, {}, 20),
        (300, {}, 50),
        (300, {"members_per_position": 10}, 30),
        (300, {"positions": 80}, 80),
        (30, {"positions": 80}, 30),
    ],
)
def test_default_position_count_is_a_fifth_of_the_members_up_to_50(
    constituent_count, flags, expected
):
    assert Settings(**flags).universe.compute_position_count(constituent_count) == expected


def test_format_4_portfolio_model_keeps_its_position_count_and_risk_aversion():
    settings = at.load_model(ROOT / "tests" / "format_4" / "models" / "shares").settings
    assert settings.universe.members_per_position == 10
    assert settings.trader.risk_aversion == 0.45


@pytest.mark.parametrize("fixture_name", ["format_4", "format_5"])
def test_saved_portfolio_model_orders_as_it_did(cli, tmp_path, fixture_name):
    shutil.copytree(ROOT / "tests" / fixture_name, tmp_path, dirs_exist_ok=True)
    run = cli("--mode test --load shares --data", tmp_path / "shares.parquet")
    saved_fills = pd.read_csv(tmp_path / "logs" / "shares" / "fills.csv")
    assert len(saved_fills) > 20
    columns = ["date", "code", "quantity"]
    pd.testing.assert_frame_equal(run.read_table("fills.csv")[columns], saved_fills[columns])
