"""A paired ablation of DeePM's ideas (arXiv 2601.05975), on futures before 2010."""

from statistics import mean
from unittest import mock

import numpy as np

import a3c_trader as at
from a3c_trader.backtesting import risk_allocation
from a3c_trader.backtesting.allocation import (
    SignalStrategy,
    build_actor_strategy,
    build_target_strategy,
)
from a3c_trader.backtesting.order_sizing import size_equal_risk_orders
from a3c_trader.backtesting.panel import MarketPanel
from a3c_trader.backtesting.portfolio_ledger import simulate_portfolio
from a3c_trader.backtesting.signals import compute_model_signals
from a3c_trader.evaluation.metrics import compute_returns, compute_sharpe_ratio
from a3c_trader.training.panel_dataset import PanelDataset
from a3c_trader.training.splits import VALIDATION_FRACTION
from benchmarks.common import BenchmarkRunner, print_table
from benchmarks.portfolios import SEEDS, format_mean_and_values, get_universe_directory

HOLDOUT_DATE = "2002-01-01"
END_DATE = "2009-12-31"
WINDOW_BARS = 63
WINDOW_COUNT = 8  # in a batch
UPDATE_COUNT = 150
VALIDATION_INTERVAL = 10  # in updates
WORST_WINDOW_WEIGHT = 0.2
SOFT_MINIMUM_TEMPERATURE = 0.02  # a Sharpe ratio per bar


def build_dense_arrays(
    universe: at.Universe, model: at.Model, training_stop: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the inputs of `model`, the scaled next returns and a mask, by date and code."""
    rows = range(universe.rows.stop)
    dataset = PanelDataset.from_universe(
        universe, rows, model.settings, (), training_stop=training_stop, has_extended_features=True
    )
    samples = dataset.select_samples(rows)
    features = dataset.build_panel(model.metadata.scaler, model.metadata.feature_indices)
    cells = dataset.date_indices[samples], dataset.code_indices[samples]
    returns, mask = np.zeros((2, len(rows), len(universe.codes)), np.float32)
    inputs = np.zeros((*mask.shape, len(features.input_indices)), np.float32)
    inputs[cells] = features.build_inputs(samples)
    returns[cells] = np.nan_to_num(dataset.returns[samples, 0])
    mask[cells] = 1
    return inputs, returns, mask


def train_on_sharpe_ratio(
    arrays: tuple[np.ndarray, ...], training_stop: int, cost: float, penalty: float, seed: int
) -> np.ndarray:
    """Return the sizes of a network that maximizes the portfolio's Sharpe ratio, net of `cost`.

    `penalty` weighs the soft minimum of the windows' ratios. Validation chooses the checkpoint.
    """
    from a3c_trader.networks import Tensor, keras, tf

    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(units, "relu") for units in (128, 64)]
    output = keras.layers.Dense(
        1, "tanh", kernel_initializer=keras.initializers.RandomNormal(0, 0.01)
    )
    network = keras.Sequential([*layers, output])
    network.build((None, None, *arrays[0].shape[1:]))
    optimizer = keras.optimizers.AdamW(0.001, weight_decay=3.0)

    def compute_loss(inputs: Tensor, returns: Tensor, mask: Tensor) -> Tensor:
        sizes = network(inputs)[..., 0] * mask
        trades = tf.abs(sizes[:, 1:] - sizes[:, :-1])
        profits = tf.reduce_sum(sizes[:, 1:] * returns[:, 1:] - cost * trades, 2)
        ratios = tf.reduce_mean(profits, 1) / (tf.math.reduce_std(profits, 1) + 1e-9)
        worst = -SOFT_MINIMUM_TEMPERATURE * tf.reduce_logsumexp(-ratios / SOFT_MINIMUM_TEMPERATURE)
        return -tf.reduce_mean(profits) / (tf.math.reduce_std(profits) + 1e-9) - penalty * worst

    @tf.function(autograph=False)
    def apply_update(*batch: Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = compute_loss(*batch)
        optimizer.apply(tape.gradient(loss, network.trainable_weights), network.trainable_weights)

    rng = np.random.default_rng(seed)
    validation_start = round(training_stop * (1 - VALIDATION_FRACTION))
    validation = [array[None, validation_start : training_stop - 2] for array in arrays]
    checkpoints = []
    for update in range(1, UPDATE_COUNT + 1):
        starts = rng.integers(WINDOW_BARS, validation_start - WINDOW_BARS - 2, WINDOW_COUNT)
        apply_update(*(array[starts[:, None] + np.arange(WINDOW_BARS)] for array in arrays))
        if update % VALIDATION_INTERVAL == 0:
            checkpoints.append((float(compute_loss(*validation)), network.get_weights()))
    network.set_weights(min(checkpoints, key=lambda checkpoint: checkpoint[0])[1])
    inputs, _, mask = (array[training_stop:] for array in arrays)
    return network(inputs[None]).numpy()[0, ..., 0] * mask


def ablate_deepm_ideas(runner: BenchmarkRunner) -> None:
    """Print the net Sharpe ratio from `HOLDOUT_DATE` to `END_DATE`, with and without each idea."""
    directory = get_universe_directory(runner)
    universe = at.load_prices(
        directory / "futures.parquet",
        portfolio=True,
        adjusted=True,
        instruments=directory / "futures_instruments.csv",
        end_date=END_DATE,
    )
    models = [at.train(universe, holdout=HOLDOUT_DATE, seed=seed) for seed in SEEDS]
    settings = models[0].settings
    rows = range(int(universe.dates.searchsorted(HOLDOUT_DATE)), universe.rows.stop)
    panel = MarketPanel.from_universe(universe, rows, settings)

    def measure_strategy(strategy: SignalStrategy) -> float:
        returns = compute_returns(simulate_portfolio(panel, strategy).accounts["equity"][:, 0])
        return float(compute_sharpe_ratio(returns, panel.bars_per_year))

    def measure_values(values: np.ndarray, varies_sizes: bool = True) -> float:
        return measure_strategy(build_actor_strategy(panel, values, varies_sizes=varies_sizes))

    values_by_seed = [
        compute_model_signals(model, panel, rows, settings)[0].action_values for model in models
    ]
    ratios = {"The default": [measure_values(values) for values in values_by_seed]}
    ratios["The three seeds as an ensemble"] = [measure_values(np.mean(values_by_seed, 0))]
    with mock.patch.object(risk_allocation, "HALF_SHRINKAGE_CODE_COUNT", 0):
        ratios["No correlations"] = [measure_values(values) for values in values_by_seed]
    ratios["Sides alone"] = [measure_values(values, False) for values in values_by_seed]
    arrays = build_dense_arrays(universe, models[0], rows.start)
    cost = models[0].metadata.round_trip_cost / 4  # DeePM trains at half of a trade's cost
    for label, penalty in (("", 0.0), (", and its worst windows", WORST_WINDOW_WEIGHT)):
        ratios[f"A loss on the Sharpe ratio{label}"] = [
            measure_strategy(build_target_strategy(sizes[:, panel.columns], size_equal_risk_orders))
            for sizes in (
                train_on_sharpe_ratio(arrays, rows.start, cost, penalty, seed) for seed in SEEDS
            )
        ]
    default = mean(ratios["The default"])
    table = [
        [label, format_mean_and_values(values, ".2f"), f"{mean(values) - default:+.2f}"]
        for label, values in ratios.items()
    ]
    print_table("DeePM's ideas", ["Variant", "Net Sharpe ratio", "Difference"], table)
