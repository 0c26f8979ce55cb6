"""The schema of model.json, which stores all model state except the weights."""

import json
from typing import Self

import msgspec
from msgspec import Struct, field

from a3c_trader.agents.types import Spaces
from a3c_trader.data.prices import PriceData
from a3c_trader.migrations import MODEL_FORMAT, migrate_model
from a3c_trader.preprocessing import (
    FUNDING_FEATURE_NAMES,
    CustomFeatureScaler,
    FeaturePipeline,
    Scaler,
)
from a3c_trader.serialization import JsonObject, encode_json, to_json_object
from a3c_trader.settings import Settings
from a3c_trader.settings.resolve import parse_values
from a3c_trader.settings.scopes import Scope, get_scope
from a3c_trader.training.splits import TrainingCutoffs
from a3c_trader.training.summary import TrainingSummary


class InstrumentMetadata(Struct, frozen=True):
    """The market type, volatility, date range and bar interval of one code or of a universe."""

    market_type: str = field(name="market")
    volatility: float = field(name="volatility")
    first_date: str = field(name="first")
    last_date: str = field(name="last")
    bar_seconds: float = field(name="bar_seconds")

    @classmethod
    def from_prices(cls, prices: PriceData, volatility: float, bar_seconds: float) -> Self:
        date_range = prices.format_date_range(prices.rows)
        return cls(prices.market, volatility, date_range["first"], date_range["last"], bar_seconds)


class ModelMetadata(Struct, frozen=True, forbid_unknown_fields=True):
    """The contents of model.json.

    Attributes:
        instruments: By code. It is empty for a Gymnasium task.
        cutoffs: The last training and validation dates of the model and its ancestors.
        ancestors_tested_until: The last held-out bar of each ancestor.
        version: The release of a3c-trader that saved it.
        fingerprints: A hash of the training and validation bars, by code.
        custom_features: The scaler of each --features column.
        funding_scaler: That of a single code's funding features, if they are inputs.
        base_cash: The base of the default initial cash, if it overrides the currency's default.
        is_windowed: Whether it runs its LSTM on a separate window for each bar, sizes an order by
            its action's probability, and observes the account's lifetime profit.
        ensemble_size: The number of networks. It is below --ensemble after an interrupted run.
        failed_validation: Whether no checkpoint exceeded the baseline policy, which then trades.
        cost_multiplier: The factor by which a portfolio's actor scales its costs.
        round_trip_cost: The median cost in a portfolio's training, in standard deviations of a bar.
        feature_indices: The features that a portfolio uses, if not all.
        has_extended_features: Whether those include the features of `extended_features.py`.
            Only such a model varies the sizes of its derivative positions.
        common_weight: The weight of the mean of a date's action values for derivatives, relative
            to their cross-sectional differences.
    """

    settings: JsonObject = field(name="settings")
    spaces: Spaces = field(name="spaces")
    scaler: Scaler = field(name="scaler")
    instruments: dict[str, InstrumentMetadata] = field(default_factory=dict, name="codes")
    cutoffs: TrainingCutoffs | None = field(default=None, name="seen")
    parent: str | None = field(default=None, name="parent")
    ancestors_tested_until: tuple[str, ...] = field(default=(), name="ancestors_tested_until")
    tested_until: str | None = field(default=None, name="tested_until")
    training: TrainingSummary | None = field(default=None, name="training")
    created: str = field(default="", name="created")
    version: str | None = field(default=None, name="version")
    fingerprints: dict[str, str] = field(default_factory=dict, name="fingerprint")
    custom_features: tuple[CustomFeatureScaler, ...] = field(default=(), name="features")
    base_cash: float | None = field(default=None, name="usual_balance")
    is_windowed: bool = field(default=False, name="windowed")
    ensemble_size: int = field(default=1, name="members")
    failed_validation: bool = field(default=False, name="knows_nothing")
    cost_multiplier: float = field(default=1.0, name="caution")
    round_trip_cost: float = field(default=1.0, name="usual_cost")
    feature_indices: tuple[int, ...] = field(default=(), name="inputs")
    has_extended_features: bool = field(default=False, name="extended")
    common_weight: float = field(default=1.0, name="common_weight")
    funding_scaler: Scaler | None = field(default=None, name="funding_scaler")

    @property
    def primary_instrument(self) -> InstrumentMetadata:
        """The first code, or a portfolio's universe with the volatility of its excess returns."""
        return next(iter(self.instruments.values()))

    @property
    def last_training_date(self) -> str | None:
        """The date of the last training bar, or the parent's if an update kept its weights."""
        if self.training and self.training.last_date:
            return self.training.last_date
        return self.cutoffs.trained_until if self.cutoffs else None

    @property
    def scope(self) -> Scope:
        return get_scope(self.settings)

    @property
    def feature_pipeline(self) -> FeaturePipeline:
        return FeaturePipeline(self.scaler, self.custom_features, self.funding_scaler)

    def to_json(self) -> bytes:
        return encode_json({"format": MODEL_FORMAT, **to_json_object(self)}, indent=2).encode()

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        """Parse the `text` of a model.json of any format. Corrupt input can raise any exception."""
        fields = migrate_model(json.loads(text))
        del fields["format"]
        metadata = msgspec.convert(fields | {"settings": parse_values(fields["settings"])}, cls)
        metadata.validate_fields()
        return metadata

    def validate_fields(self) -> None:
        """Raise ValueError if the fields contradict each other."""
        settings = Settings.from_values({}, self.settings)
        custom_feature_count = len(settings.inputs.features)
        training = self.training
        if training and (
            training.update_count is None
            or min(training.steps, training.seconds, training.update_count) < 0
        ):
            raise ValueError("training has no valid steps, seconds and updates")
        if not 1 <= self.ensemble_size <= settings.trader.ensemble:
            raise ValueError(
                f"members is {self.ensemble_size}, expected 1 to {settings.trader.ensemble}"
            )
        if "model" not in self.settings:
            raise ValueError("settings has no model")
        if not self.instruments and not self.scope.combines_codes:
            return  # a Gymnasium task
        scaler_sizes = {len(self.scaler.mean), len(self.scaler.std)}
        if self.scope.combines_codes:
            expected_shapes = {(len(self.feature_indices) or 2 * size,) for size in scaler_sizes}
            has_positive_costs = min(self.cost_multiplier, self.round_trip_cost) > 0
            is_consistent = (
                expected_shapes == {self.spaces.observation_shape} and has_positive_costs
            )
        else:
            funding = self.funding_scaler or Scaler((), ())
            funding_count = len(FUNDING_FEATURE_NAMES) if self.funding_scaler else 0
            spaces = Spaces.from_custom_feature_count(custom_feature_count + funding_count)
            is_consistent = (
                self.spaces == spaces
                and scaler_sizes == {spaces.feature_count - funding_count}
                and len(funding.mean) == len(funding.std) == funding_count
            )
        if not (
            is_consistent
            and len(self.custom_features) == custom_feature_count
            and self.instruments
            and self.cutoffs
        ):
            raise ValueError("scaler, features, codes or seen is incomplete")
