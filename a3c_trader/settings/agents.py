"""The agents' hyperparameters. Runs that agree on these groups can share traced graphs."""

from dataclasses import dataclass

from a3c_trader.settings.options import SettingGroup, SettingValues, declare_option
from a3c_trader.settings.scopes import PORTFOLIO, get_scope

AUTO = "auto"
REWARD = "reward"
FORECAST = "forecast"
OBJECTIVES = AUTO, REWARD, FORECAST


@dataclass(frozen=True)
class LearnerSettings(SettingGroup):
    title = "Learning"
    used_by = "learning"
    is_inherited = True

    lr: float = declare_option(0.003, "learning rate", bounds=(1e-9, 1), is_common=True)
    weight_decay: float = declare_option(0.3, "decoupled weight decay", bounds=(0, 100))
    max_gradient: float = declare_option(1.0, "gradients' clipping norm", bounds=(1e-6, 1e6))
    averaging: float = declare_option(
        0.25, "fraction of the run so far that saved weights average", bounds=(0, 1)
    )
    t_max: int = declare_option(16, "rollout length, in steps", bounds=(1, 256))
    segments: int = declare_option(256, "maximum parallel episodes in a worker", bounds=(1, 1024))
    gamma: float = declare_option(0.95, "discount factor", bounds=(0, 0.9999))


@dataclass(frozen=True)
class TraderSettings(SettingGroup):
    title = "Learning to trade"
    used_by = "market"
    is_inherited = True

    risk_aversion: float = declare_option(
        0.45,
        "penalty on squared exposure, relative to the forecast RMS, or on a portfolio's covariance",
        bounds=(0, 10),
        used_by="learning|portfolio",
    )
    ensemble: int = declare_option(
        1,
        "networks in the model, each with the whole budget",
        bounds=(1, 20),
        is_common=True,
        is_fixed=True,
        used_by="learning",
    )


@dataclass(frozen=True)
class ActorCriticSettings(SettingGroup):
    title = "Actor-critics"
    used_by = "learning LSTMDNN|DNN|DVRL|GRU"
    is_inherited = True

    entropy_weight: float = declare_option(0.55, "weight of the entropy bonus", bounds=(0, 10))
    value_weight: float = declare_option(0.1, "weight of the critic's loss", bounds=(0, 100))


@dataclass(frozen=True)
class NetworkSettings(SettingGroup):
    title = "LSTMDNN and DNN"
    used_by = "LSTMDNN|DNN"
    is_inherited = True

    n_steps: int = declare_option(
        10,
        "bars in the LSTM's window",
        bounds=(1, 250),
        is_common=True,
        is_fixed=True,
        used_by="LSTMDNN",
    )
    objective: str = declare_option(
        AUTO,
        "what trains the shared layers",
        choices=OBJECTIVES,
        is_common=True,
        used_by="learning single",
    )
    anchoring: float = declare_option(
        5.0,
        "decay of the forecaster's weights toward their initial values",
        bounds=(0, 1e4),
        used_by="learning",
    )
    dropout: float = declare_option(0.0, "dropout rate", bounds=(0, 0.9), used_by="learning")


@dataclass(frozen=True)
class BeliefSettings(SettingGroup):
    title = "DVRL and GRU"
    used_by = "DVRL|GRU"
    is_inherited = True

    h_dim: int = declare_option(32, "size of the recurrent state", bounds=(1, 512), is_fixed=True)
    z_dim: int = declare_option(
        8, "size of DVRL's latent state", bounds=(1, 512), is_fixed=True, used_by="DVRL"
    )
    action_encoding: int = declare_option(
        16, "size of the action's encoding", bounds=(1, 512), is_fixed=True
    )
    cnn_channels: tuple[int, ...] = declare_option(
        (16, 32, 32),
        "channels of the three convolutions",
        bounds=(1, 128),
        is_fixed=True,
        used_by="task",
    )
    particles: int = declare_option(
        8, "particles in DVRL's belief", bounds=(1, 256), used_by="DVRL"
    )
    observe_reward: bool = declare_option(True, "the reward is an observation too", is_fixed=True)
    detach_v: bool = declare_option(
        False, "stop the value loss's gradient at the belief", used_by="learning"
    )
    elbo_weight: float = declare_option(
        0.1, "weight of DVRL's model loss", bounds=(0, 100), used_by="learning DVRL"
    )

    def validate_values(self) -> None:
        self.validate_length("cnn_channels", 3)


# With more segments, particles take too much memory, and Q-learning finishes too few passes.
_RECURRENT_TRADER = {"segments": 32, "entropy_weight": 0.05}
MODEL_DEFAULTS: dict[str, SettingValues] = {
    "QLEARNING": {"segments": 32, "weight_decay": 10.0},
    "DVRL": _RECURRENT_TRADER,
    "GRU": _RECURRENT_TRADER,
}
PORTFOLIO_DEFAULTS: SettingValues = {"model": "DNN", "gamma": 0.98, "risk_aversion": 0.9}
# DNN's forecasts learn from replayed samples, so its rollouts only train the actor and the critic.
PORTFOLIO_DNN_DEFAULTS: SettingValues = {"segments": 40}
TASK_DEFAULTS: SettingValues = {
    "lr": 0.001,
    "t_max": 25,
    "segments": 32,
    "max_gradient": 0.5,
    "value_weight": 0.5,
    "model": "DVRL",
    "gamma": 0.99,
    "entropy_weight": 0.01,
    "weight_decay": 0.0,
    "averaging": 0.02,
}


def get_default_values(values: SettingValues) -> SettingValues:
    """Return the defaults that depend on the model, the scope or the task in `values`."""
    if values.get("env") or values.get("entry_point"):
        return TASK_DEFAULTS
    if get_scope(values) == PORTFOLIO:
        has_lstm = values.get("model") == "LSTMDNN"
        return {**PORTFOLIO_DEFAULTS, **({} if has_lstm else PORTFOLIO_DNN_DEFAULTS)}
    return MODEL_DEFAULTS.get(values.get("model", ""), {})
