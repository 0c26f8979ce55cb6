"""A trained model: its weights, feature pipeline and training date range."""

import contextlib
import datetime as dt
import hashlib
import io
import json
import logging
import os
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from msgspec import structs

from a3c_trader import __version__
from a3c_trader.agents import borrow_agent, borrow_agents
from a3c_trader.agents.policies import BaselinePolicy, combine_policies
from a3c_trader.agents.types import MarketFeatures, Policy
from a3c_trader.backtesting.market import build_market_data
from a3c_trader.data.instruments import DERIVATIVE_MARKET_TYPES
from a3c_trader.data.market_data import MarketData
from a3c_trader.data.prices import PriceData, Prices
from a3c_trader.data.symbols import has_risk_premium
from a3c_trader.data.timestamps import format_timestamp, infer_bar_interval
from a3c_trader.learner import Checkpoint
from a3c_trader.migrations import NewerFormatError
from a3c_trader.settings import Settings
from a3c_trader.settings.run import RECURRENT_MODELS
from a3c_trader.training.metadata import ModelMetadata
from a3c_trader.training.model_files import (
    METADATA_FILE,
    METRICS_FILE,
    NETWORK_FILE,
    OPTIMIZER_FILE,
    has_model_files,
    read_checkpoint,
    write_checkpoint,
)
from a3c_trader.training.splits import find_row_index
from a3c_trader.training.summary import TrainingSummary
from a3c_trader.utils import UserError, expand_home

if TYPE_CHECKING:
    from a3c_trader.agents.base import Agent

log = logging.getLogger("a3c_trader")

# After this many bars, the slowest moving average no longer depends on its initial value.
PREDICTION_HISTORY_BARS = 6000


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A trained model. It is immutable and picklable, so threads and cluster nodes can share it."""

    metadata: ModelMetadata
    files: dict[str, bytes]  # by file name: each network and optimiser, and the training metrics
    name: str = "(unsaved)"

    def __repr__(self) -> str:
        metadata = self.metadata
        subject = " ".join(metadata.instruments) or self.settings.task.name
        cutoffs = metadata.cutoffs
        suffix = f", which has seen bars up to {cutoffs.selected_until}" if cutoffs else ""
        return f"<{metadata.settings['model']} model of {subject}{suffix}>"

    def predict(self, prices: Any = (), **flags: Any) -> Any:
        """Return the model's orders for the open after the last bar of `prices`.

        Args:
            prices: The return value of `load_prices`, or any source that it accepts.
            **flags: Such as `cash`, `position`, `entry_price` and `end_date`. A portfolio takes
                `holdings`: a file, or a dict or Series of quantities by code.

        Returns:
            A `Prediction` for one code, or `Orders` for a portfolio.
        """
        from a3c_trader.api import predict_orders

        return predict_orders(self, prices, flags)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the model in the format that `load_model` and `--load` read.

        Args:
            folder: The output directory.
            overwrite: Whether to replace a different model in that directory.
        """
        path = Path(expand_home(os.fspath(folder)))
        content = self.metadata.to_json()
        if has_model_files(path) and not overwrite and not has_metadata(path, content):
            raise UserError(
                f"{path} holds another model. Choose a new directory, or pass overwrite=True."
            )
        write_checkpoint(path, self.files | {METADATA_FILE: content})

    @property
    def record(self) -> ModelMetadata:
        """The documented name of `metadata`."""
        return self.metadata

    @property
    def training(self) -> TrainingSummary:
        assert self.metadata.training
        return self.metadata.training

    @property
    def metrics(self) -> pd.DataFrame:
        """The training metrics, as in metrics.csv."""
        return pd.read_csv(io.BytesIO(self.files.get(METRICS_FILE, b"steps")))

    @cached_property
    def content_hash(self) -> str:
        """A hash of the optimiser states and the fallback flag. It does not depend on `name`."""
        optimizer_states = [
            self.files[optimizer_file]
            for _, optimizer_file in list_ensemble_files(self.metadata.ensemble_size)
        ]
        return hashlib.sha256(
            b"".join([*optimizer_states, bytes([self.metadata.failed_validation])])
        ).hexdigest()[:16]

    def uses_fallback(self, settings: Settings) -> bool:
        """Return whether the baseline policy replaces the network under `settings`."""
        return self.metadata.failed_validation and settings.run.fallback

    @property
    def settings(self) -> Settings:
        return Settings.from_values({}, self.metadata.settings)

    @classmethod
    def from_checkpoints(
        cls,
        metadata: ModelMetadata,
        agent: Agent,
        checkpoints: Sequence[Checkpoint],
        metrics_csv: bytes,
    ) -> Model:
        """Serialize one checkpoint per ensemble member. This overwrites the weights of `agent`."""
        files = {METRICS_FILE: metrics_csv}
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            for checkpoint, (network_file, optimizer_file) in zip(
                checkpoints, list_ensemble_files(len(checkpoints)), strict=True
            ):
                agent.set_weights(checkpoint.weights)
                agent.network.save(Path(directory, network_file))
                np.savez(
                    Path(directory, optimizer_file),
                    momentum=checkpoint.first_moment,
                    variance=checkpoint.second_moment,
                    updates=checkpoint.update_count,
                )
                for file_name in (network_file, optimizer_file):
                    files[file_name] = Path(directory, file_name).read_bytes()
        metadata = structs.replace(
            metadata,
            created=dt.datetime.now(dt.UTC).isoformat(),
            version=__version__,
            ensemble_size=len(checkpoints),
        )
        return cls(metadata, files)

    @classmethod
    def from_directory(cls, directory: Path, name: str) -> Model:
        """Load the model `name` from `directory`, and verify the checksums of its archives."""
        metadata = read_model_metadata(directory, name)
        required_files = [
            file_name for pair in list_ensemble_files(metadata.ensemble_size) for file_name in pair
        ]
        files = read_checkpoint(directory, *required_files, METRICS_FILE)
        for file_name in required_files:
            try:
                with zipfile.ZipFile(io.BytesIO(files[file_name])) as archive:
                    for entry_name in archive.namelist():
                        archive.read(entry_name)  # checks its CRC
            except Exception:  # a corrupt archive can raise many exception types
                raise make_corruption_error(name, f"{file_name} is missing or corrupt") from None
        return cls(metadata, files, name)

    @cached_property
    def checkpoints(self) -> list[Checkpoint]:
        """The weights and optimiser state of each network. The first access imports TensorFlow."""
        with borrow_agent(self.settings, self.metadata.spaces) as agent:
            return [
                self._decode_checkpoint(agent, *file_names)
                for file_names in list_ensemble_files(self.metadata.ensemble_size)
            ]

    def _decode_checkpoint(
        self, agent: Agent, network_file: str, optimizer_file: str
    ) -> Checkpoint:
        try:
            # Load only the weights: Keras's load_model would build any object that the file names.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
                Path(directory, network_file).write_bytes(self.files[network_file])
                agent.network.load_weights(Path(directory, network_file))
            with np.load(io.BytesIO(self.files[optimizer_file]), allow_pickle=False) as state:
                first_moment = state["momentum"]
                second_moment = state["variance"]
                update_count = state["updates"]
        except ValueError, KeyError:
            raise make_corruption_error(
                self.name, f"{network_file} or {optimizer_file} does not match its settings"
            ) from None
        weights = agent.get_weights()
        has_equal_shapes = weights.shape == first_moment.shape == second_moment.shape
        if not has_equal_shapes or not np.isfinite(weights).all():
            raise make_corruption_error(
                self.name,
                f"the weights in {network_file} are not finite or do not match {optimizer_file}",
            )
        return Checkpoint(weights, first_moment, second_moment, int(update_count))

    def load_agents(self, settings: Settings) -> AbstractContextManager[list[Agent]]:
        """Return a context manager that yields one loaded agent per ensemble member."""
        weights = [checkpoint.weights for checkpoint in self.checkpoints]
        return borrow_agents(settings, self.metadata.spaces, weights)

    def build_market_features(
        self, prices: Prices, market_data: MarketData, settings: Settings
    ) -> MarketFeatures:
        """Compute the features of `prices` with the scaler and volatility from training."""
        instrument = self.metadata.instruments.get(prices.code) or self.metadata.primary_instrument
        features = self.metadata.feature_pipeline.transform(prices, settings.inputs)
        return MarketFeatures(
            market_data,
            features,
            np.array([instrument.volatility]),
            instrument.bar_seconds,
            self.metadata.is_windowed,
        )

    @contextlib.contextmanager
    def load_policy(
        self, prices: Prices, market_features: MarketFeatures, settings: Settings, rows: range
    ) -> Iterator[Policy]:
        """Yield the policy for `rows`: the ensemble's, or the baseline policy as a fallback."""
        if self.uses_fallback(settings):
            is_premium_code = np.array([has_risk_premium(prices.code, prices.market)])
            yield BaselinePolicy(market_features, settings.account, is_premium_code)
            return
        with self.load_agents(settings) as agents:
            yield self.build_ensemble_policy(
                agents, market_features, np.arange(rows.start, rows.stop)
            )

    def build_ensemble_policy(
        self, agents: Sequence[Agent], market_features: MarketFeatures, rows: np.ndarray
    ) -> Policy:
        return combine_policies([agent.build_policy(market_features, rows) for agent in agents])

    def count_holdout_tests(self, prices: PriceData, rows: range) -> int:
        """Return 1 plus the number of ancestors that were tested on `rows`, under any --home."""
        first_date = format_timestamp(prices.dates[rows.start])
        return 1 + sum(date >= first_date for date in self.metadata.ancestors_tested_until)

    def find_out_of_sample_start(self, prices: Prices) -> int:
        """Return the first row of `prices` after the model's training and validation bars."""
        assert self.metadata.cutoffs
        return find_row_index(prices, self.metadata.cutoffs.selected_until, "right")

    def build_market_data(self, prices: Prices, settings: Settings) -> MarketData:
        first_row = self.find_out_of_sample_start(prices)
        return build_market_data(prices, settings.account, first_row, self.metadata.base_cash)

    def slice_prediction_history(self, prices: Prices) -> Prices:
        """Return the last bars of `prices` that a prediction depends on, in quoted units.

        A recurrent model also needs all out-of-sample bars, to compute its belief state.
        """
        bar_count = PREDICTION_HISTORY_BARS
        if self.metadata.settings["model"] in RECURRENT_MODELS:
            bar_count += prices.rows.stop - self.find_out_of_sample_start(prices)
        return prices.copy_last_bars(bar_count).rescale_to_quoted_close()

    def validate_prices(self, prices: PriceData) -> None:
        """Raise UserError if the bar interval or market type of `prices` differs from training.

        Log a message if the bars that the model trained on have changed since.
        """
        metadata = self.metadata
        if not metadata.cutoffs:
            raise UserError(f"The model {self.name} plays a Gymnasium task, so it takes no prices.")
        expected_hours = metadata.primary_instrument.bar_seconds / 3600
        actual_hours = infer_bar_interval(prices.dates).total_seconds() / 3600
        if not 0.8 < actual_hours / expected_hours < 1.25:
            raise UserError(
                f"The model {self.name} was trained on {expected_hours:.3g}-hour bars, but these "
                f"are {actual_hours:.3g} hours apart. Use bars of the same size, or train a new "
                "model."
            )
        if metadata.scope.combines_codes and (
            metadata.primary_instrument.market_type in DERIVATIVE_MARKET_TYPES
        ) != (prices.market in DERIVATIVE_MARKET_TYPES):
            raise UserError(
                f"The model {self.name} was trained on the market "
                f"{metadata.primary_instrument.market_type}, and "
                f"cannot trade {prices.market}. Train a new one."
            )
        if isinstance(prices, Prices) and (expected_hash := metadata.fingerprints.get(prices.code)):
            first_date = metadata.instruments[prices.code].first_date
            if (
                prices.compute_fingerprint(first_date, metadata.cutoffs.selected_until)
                != expected_hash
            ):
                log.info(f"{prices.code}'s earlier bars differ from those that the model saw.")


def list_ensemble_files(ensemble_size: int) -> list[tuple[str, str]]:
    """Return the (network, optimiser) file names of each of the `ensemble_size` members."""
    suffixes = ["", *(f"-{number}" for number in range(2, ensemble_size + 1))]
    return [
        (NETWORK_FILE.replace(".", f"{suffix}."), OPTIMIZER_FILE.replace(".", f"{suffix}."))
        for suffix in suffixes
    ]


def make_corruption_error(name: str, cause: str) -> UserError:
    return UserError(f"The model {name} is damaged: {cause}. Train again, or --load another.")


def read_model_metadata(directory: Path, name: str) -> ModelMetadata:
    """Parse the model.json in `directory`. Error messages refer to the model as `name`."""
    try:
        return ModelMetadata.from_json(read_checkpoint(directory, METADATA_FILE)[METADATA_FILE])
    except NewerFormatError:
        raise UserError(
            f"The model {name} was saved by a newer a3c-trader. Upgrade this one."
        ) from None
    except Exception:  # a field of the wrong type can raise any exception
        raise make_corruption_error(name, f"{METADATA_FILE} is missing or unreadable") from None


def has_metadata(directory: Path, content: bytes) -> bool:
    """Return whether the model.json in `directory` has the same fields as `content`."""
    try:
        return json.loads(read_checkpoint(directory, METADATA_FILE)[METADATA_FILE]) == json.loads(
            content
        )
    except KeyError, ValueError:
        return False
