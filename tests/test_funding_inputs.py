"""A single perpetual's funding rates as features, and as part of the return that is learned."""

import numpy as np
import pandas as pd
import pytest

import a3c_trader as at
from a3c_trader.agents.types import MarketFeatures
from a3c_trader.pipelines import PIPELINES
from a3c_trader.preprocessing import FeaturePipeline, compute_funding_features
from a3c_trader.settings import Settings
from a3c_trader.settings.execution import ExecutionSettings
from a3c_trader.training.datasets import compute_data_splits
from a3c_trader.training.feature_selection import select_features
from a3c_trader.training.model import Model
from tests.helpers import ROOT, make_bars, make_market_data
from tests.paper_accounts import ScriptedAccount, make_prices
from tests.price_tables import load_table_prices, make_flat_table

BAR_COUNT = 2000
VOLATILITY = 0.01


def make_planted_table(seed=0):
    """Return a fair random walk whose persistent funding rate is half of its volatility."""
    generator = np.random.default_rng(seed)
    closes = 100 * np.cumprod(1 + generator.normal(0, VOLATILITY, BAR_COUNT))
    rates = pd.Series(generator.normal(size=BAR_COUNT)).ewm(alpha=0.1).mean().to_numpy()
    bars = make_bars(np.append(100, closes[:-1]), closes, "2016-01-01", volume=1e9)
    bars = bars.drop(columns=["halted", "roll", "traded"]).rename_axis("date")
    return bars.assign(funding=VOLATILITY / 2 * rates / rates.std())


def write_rates(path, table):
    """Write each daily rate of `table` as three payments, and return `path`."""
    times = pd.date_range(table.index[0], periods=3 * len(table) + 1, freq="8h", name="date")[1:]
    pd.DataFrame({"rate": table.funding.to_numpy().repeat(3) / 3}, times).to_csv(path)
    return path


def build_spec(price_series, parent=None):
    settings = parent.settings if parent else Settings(model="DNN")
    splits = compute_data_splits(price_series, settings, parent)
    return PIPELINES[settings.scope].build_training_spec(price_series, splits, settings, parent)


def test_features_match_a_hand_calculation(tmp_path):
    table = make_flat_table([100] * 5, funding=[0.0001, 0.0003, np.nan, -0.0001, 0.0002])
    features = compute_funding_features(load_table_prices(tmp_path, table))
    scale = 0.01 * (1e-4 + 0.001)  # the floor of the RMS return
    np.testing.assert_allclose(np.sinh(features[:, 0]) * scale, table.funding, rtol=1e-5)
    np.testing.assert_allclose(np.sinh(features[:, 1]) * scale, np.r_[1, 2, 2, 1, 0.5] / 1e4, 1e-5)


@pytest.mark.parametrize("has_payments_in_gap", [True, False])
def test_later_bars_and_payments_change_no_feature(tmp_path, has_payments_in_gap):
    table = make_planted_table()[:120]
    gap_dates = table.index[100:103]
    rates_path = write_rates(tmp_path / "rates.csv", table)
    if not has_payments_in_gap:
        rates = pd.read_csv(rates_path)
        rates.drop(range(300, 309)).to_csv(rates_path, index=False)
    table = table.drop(index=gap_dates, columns="funding")
    full, cut = (
        compute_funding_features(load_table_prices(tmp_path, bars, funding=str(rates_path)))
        for bars in (table, table[:100])
    )
    assert np.isfinite(cut).all()
    np.testing.assert_array_equal(full[:100], cut)


@pytest.mark.parametrize("delay", [0, 1])
def test_the_learned_return_is_net_of_the_funding_of_its_own_bar(delay):
    opens, closes = [100, 100, 100, 110, 110], [100, 100, 120, 110, 110]
    bars = make_bars(opens, closes, funding=[0.5, 0.5, 0.01, 0.5, 0.5])
    market_data = make_market_data(bars, Settings(market="perpetual"))
    execution = ExecutionSettings(delay=delay)
    for has_funding, expected in (True, 0.1 - 0.012), (False, 0.1):
        features = MarketFeatures(
            market_data, None, np.array([0.02]), 86_400, False, execution, has_funding
        )
        returns = features.compute_normalized_returns(np.array([1 - delay]))
        assert returns == pytest.approx([expected / 0.02])


def test_timing_test_counts_the_funding_that_a_rule_earns(tmp_path):
    table = make_planted_table()
    prices = load_table_prices(tmp_path, table)
    summary = at.backtest(-np.sign(table.funding), prices, holdout=0.5).summary
    assert summary["verdict"] == "skill" and summary["p_value"] < 1e-6


def test_paper_timing_terms_are_net_of_funding(tmp_path):
    account = ScriptedAccount(tmp_path)
    table = make_prices().assign(open=100.0, high=101.0, low=99.0, close=100.0, funding=0.0)
    table.loc[102, "funding"] = 0.01
    for date_index, quantity in enumerate([0, 500, 0, 0], 100):
        account.update(table, date_index, "--market perpetual", {"AAA": quantity}, hours=24)
    # The second exposure is 0.5, the mean of the first two is 0.25, and the return is -0.01.
    assert pd.read_csv(account.logs / "evidence.csv").timing[2] == pytest.approx(-0.0025)


def test_steady_funding_is_not_shrunk_like_the_drift_of_prices():
    bars = make_bars([100] * 300, funding=0.002)
    market_data = make_market_data(bars, Settings(market="perpetual"))
    features = MarketFeatures(
        market_data, np.zeros((300, 1), np.float32), np.array([0.02]), 86_400, has_funding=True
    )
    selection = select_features(features, [range(298)], 1, np.zeros(1), 365)
    assert [*selection.drift, *selection.shrunk_drift] == pytest.approx([-0.1, -0.1])


def test_a_pool_reads_no_funding_as_0_and_missing_rates_as_the_mean(tmp_path):
    table = make_planted_table()[:300]
    table["funding"] = abs(table.funding) / 10
    bare_table = table.drop(columns="funding")
    perpetual = load_table_prices(tmp_path, table)
    spot = load_table_prices(tmp_path, bare_table, market="spot")
    unknown = load_table_prices(tmp_path, bare_table, market="perpetual")
    zero = load_table_prices(tmp_path, table.assign(funding=0.0))

    def fit_pipeline(*price_series):
        rows = [range(80, 300)] * len(price_series)
        return FeaturePipeline.fit(price_series, rows, Settings().inputs)

    plain_pipeline, plain_features = fit_pipeline(spot, unknown, zero)
    assert plain_pipeline.funding_scaler is None
    pipeline, features = fit_pipeline(perpetual, spot, unknown)
    np.testing.assert_array_equal(features[0][:, :24], plain_features[0])
    mean, std = np.array(pipeline.funding_scaler.mean), np.array(pipeline.funding_scaler.std)
    assert mean == pytest.approx(compute_funding_features(perpetual)[80:].mean(0) / 2, rel=1e-4)
    assert features[1][-1, 24:] == pytest.approx(-mean / std)
    assert not features[2][:, 24:].any()


def test_an_earlier_models_update_keeps_its_inputs_and_returns(tmp_path):
    prices = load_table_prices(tmp_path, make_planted_table())
    parent = Model.from_directory(ROOT / "tests/format_3/models/reward", "reward")
    for model, feature_count in (parent, 24), (None, 29):
        training_data = build_spec([prices], model).training_data
        assert training_data.spaces.feature_count == feature_count
        assert training_data.market_features.has_funding == (model is None)


@pytest.mark.slow
def test_agent_learns_a_return_that_only_the_funding_rate_predicts(cli, tmp_path):
    table = make_planted_table()
    rates_path = write_rates(tmp_path / "rates.csv", table)
    table.drop(columns="funding").to_csv(tmp_path / "COIN.csv")
    flags = "--model DNN --workers 1 --steps 150000 --data"
    outcome = cli(flags, tmp_path / "COIN.csv", "--funding", rates_path, name="carry")
    evaluation = outcome.summary["test"]
    assert next(iter(evaluation["reliance"])).startswith("funding")
    assert evaluation["agent"]["sharpe"] > 4
    ledger = outcome.read_table()
    rates = table.funding.to_numpy()[-len(ledger) :]
    assert np.corrcoef(ledger.position[1:], rates[:-1])[0, 1] < -0.6

    def predict_quantity(rate):
        """Predict with `rate` on the last bars of the model's own --funding file."""
        table.loc[table.index[-10:], "funding"] = rate
        write_rates(rates_path, table)
        model = at.load_model(tmp_path / "models" / "carry")
        prediction = cli("--mode predict --load carry --cash 10000").summary["prediction"]
        assert prediction["quantity"] == model.predict(table, cash=10_000).quantity
        return prediction["quantity"]

    assert predict_quantity(0.008) < 0 < predict_quantity(-0.008)
    write_rates(rates_path, table[:-20])
    for _ in range(2):
        outcome = cli("--mode predict --load carry --cash 10000")
        assert outcome.status == 0 and "an input of this model" in outcome.stdout
        rates_path.unlink(missing_ok=True)
