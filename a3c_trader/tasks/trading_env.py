"""The trading simulator as a Gymnasium environment, for agents from other libraries."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from a3c_trader.backtesting.market import build_market_data, validate_no_lookahead
from a3c_trader.data.call_arguments import PriceSource, load_single_sources
from a3c_trader.data.prices import list_code_sources, load_prices
from a3c_trader.environment import ACCOUNT_FEATURE_COUNT, ACTION_COUNT, Simulator
from a3c_trader.preprocessing import MAX_SCALED_VALUE, FeaturePipeline, extract_windows
from a3c_trader.settings import Settings
from a3c_trader.settings.resolve import resolve_flags, warn_unused_flags
from a3c_trader.training.splits import compute_holdout_start, split_periods
from a3c_trader.utils import UserError

MAX_RENDERED_BARS = 100
PERIODS = ("training", "validation", "held_out")
type Observation = dict[str, np.ndarray]


class InvalidActionError(gymnasium.error.InvalidAction, ValueError):
    pass


class TradingEnv(gymnasium.Env[Observation, np.int64]):
    """A single-account environment over `prices`, or over keyword flags such as `code="NASDAQ"`.

    Episodes start at a random bar if `period` is "training", and otherwise at the period's first
    bar. The reward is the bar's change in equity after costs, as a fraction of equity.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(
        self,
        period: str = "training",
        prices: PriceSource | None = None,
        render_mode: str | None = None,
        **flags: Any,
    ) -> None:
        if period not in PERIODS:
            raise UserError(f"period must be one of {', '.join(PERIODS)}, not {period!r}.")
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise UserError(f"render_mode must be None or 'rgb_array', not {render_mode!r}.")
        self.period = period
        self.render_mode = render_mode
        if prices is None:
            source_settings = Settings.from_values(resolve_flags(flags))
            prices = load_prices(source_settings, *list_code_sources(source_settings)[0])
        self.settings, price_series = load_single_sources(
            [prices], resolve_flags(flags) | {"mode": "train"}
        )
        if execution_flags := self.settings.execution.list_flags():
            raise UserError(
                "TradingEnv fills every action at the next open, so it does not support "
                f"{' '.join(execution_flags)}. Leave that out."
            )
        warn_unused_flags(self.settings, flags, is_command=False)
        holdout_start = compute_holdout_start(price_series, self.settings.source.holdout)
        (split,) = split_periods(price_series, self.settings, holdout_start)
        self.rows = getattr(split, period)
        feature_settings = self.settings.inputs
        validate_no_lookahead(
            price_series[0], feature_settings, range(split.training.start, self.rows.stop)
        )
        _, (self.features,) = FeaturePipeline.fit(
            price_series, [split.training], feature_settings, allows_funding=False
        )
        self.market_data = build_market_data(
            price_series[0], self.settings.account, split.held_out.start
        )
        if not self.rows:
            raise UserError("No bars are held out. Give a holdout above 0.")
        window_shape = (self.settings.network.n_steps, self.features.shape[1])
        self.observation_space: Any = spaces.Dict(
            chart=spaces.Box(-MAX_SCALED_VALUE, MAX_SCALED_VALUE, window_shape),
            balance=spaces.Box(-1, 1, (ACCOUNT_FEATURE_COUNT,)),
        )
        self.action_space = spaces.Discrete(ACTION_COUNT)

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[Observation, dict[str, object]]:
        super().reset(seed=seed)
        start_index = self.rows.start
        if self.period == "training":
            start_index = int(self.np_random.integers(start_index, self.rows.stop - 1))
        self.simulator = Simulator(self.market_data, self.settings.account, np.array([start_index]))
        return self._get_observation(), self._get_info()

    def step(self, action: np.int64) -> tuple[Observation, float, bool, bool, dict[str, object]]:
        simulator = self.simulator
        last_index = self.rows.stop - 1
        if simulator["row"][0] >= last_index:
            raise gymnasium.error.ResetNeeded(
                f"The {self.period} period has no more bars. Call reset()."
            )
        if np.size(action) != 1 or np.ravel(action)[0] not in range(ACTION_COUNT):
            raise InvalidActionError(f"action must be 0, 1 or 2, not {action!r}.")
        previous_equity = simulator["equity"][0]
        simulator.step(np.ravel(action), np.ones(1))
        reward = float((simulator["equity"][0] - previous_equity) / abs(previous_equity))
        is_terminated = bool(simulator["closed"][0] and not simulator["lots"][0])
        is_truncated = bool(simulator["row"][0] >= last_index)
        return self._get_observation(), reward, is_terminated, is_truncated, self._get_info()

    def render(self) -> Any:
        """Return an RGB plot of the latest closes, or None if `render_mode` is None."""
        if not self.render_mode:
            return None
        from a3c_trader.tasks.rendering import render_price_frame

        account = self.simulator.accounts[0]
        closes = self.market_data.close[: account["row"] + 1][-MAX_RENDERED_BARS:]
        return render_price_frame(closes, account["position"], account["equity"])

    def _get_observation(self) -> Observation:
        simulator = self.simulator
        feature_window = extract_windows(
            self.features, simulator["row"], self.settings.network.n_steps
        )[0]
        return {
            "chart": feature_window,
            "balance": simulator.compute_account_features(is_lifetime_return=True)[0],
        }

    def _get_info(self) -> dict[str, object]:
        simulator = self.simulator
        info = {name: float(simulator[name][0]) for name in ("equity", "cash", "position")}
        date = np.datetime_as_string(self.market_data.dates[simulator["row"][0]], "s")
        return {**info, "date": str(date)}
