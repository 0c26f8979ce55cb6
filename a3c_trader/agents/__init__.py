"""The agent registry and cache. TensorFlow is imported only when an agent is created."""

import contextlib
import importlib
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from a3c_trader.agents.types import Spaces
from a3c_trader.settings import Settings
from a3c_trader.settings.scopes import PORTFOLIO, SINGLE

if TYPE_CHECKING:
    from a3c_trader.agents.base import Agent

ACTOR_CRITIC = "a3c_trader.agents.a3c:ActorCritic"
RECURRENT_AGENT = "a3c_trader.agents.recurrent:RecurrentAgent"
PORTFOLIO_ACTOR_CRITIC = "a3c_trader.agents.portfolio:PortfolioActorCritic"
AGENTS = {
    SINGLE: {
        "LSTMDNN": ACTOR_CRITIC,
        "DNN": ACTOR_CRITIC,
        "QLEARNING": "a3c_trader.agents.qlearning:QLearner",
        "DVRL": RECURRENT_AGENT,
        "GRU": RECURRENT_AGENT,
    },
    PORTFOLIO: {"LSTMDNN": PORTFOLIO_ACTOR_CRITIC, "DNN": PORTFOLIO_ACTOR_CRITIC},
}
MAX_CACHED_AGENTS = 4

_cached_agents: list[tuple[object, Agent]] = []  # (cache key, idle agent), oldest first
_cache_lock = threading.Lock()


@contextlib.contextmanager
def borrow_agent(settings: Settings, spaces: Spaces) -> Iterator[Agent]:
    """Yield an agent for exclusive use. The caller must set its weights.

    Runs with the same traced `settings` and `spaces` reuse a cached agent, so a batch traces its
    TensorFlow graphs once.
    """
    class_path = AGENTS[settings.scope][settings.run.model]
    module_name, _, class_name = class_path.partition(":")
    agent_class: type[Agent] = getattr(importlib.import_module(module_name), class_name)
    groups = (
        settings.learner,
        settings.trader,
        settings.actor_critic,
        settings.network,
        settings.belief,
    )
    traced_settings = {
        name: value
        for group in groups
        for name, value in vars(group).items()
        if name not in agent_class.untraced_settings
    }
    cache_key = class_path, settings.run.model, traced_settings, spaces
    with _cache_lock:
        cache_index = next(
            (index for index, (key, _) in enumerate(_cached_agents) if key == cache_key), None
        )
        agent = None if cache_index is None else _cached_agents.pop(cache_index)[1]
    agent = agent or agent_class(settings, spaces)
    agent.settings = settings
    try:
        yield agent
    finally:
        with _cache_lock:
            _cached_agents[:] = [*_cached_agents, (cache_key, agent)][-MAX_CACHED_AGENTS:]


@contextlib.contextmanager
def borrow_agents(
    settings: Settings, spaces: Spaces, weight_vectors: Sequence[np.ndarray]
) -> Iterator[list[Agent]]:
    """Yield one agent for each of `weight_vectors`, with those weights set."""
    with contextlib.ExitStack() as stack:
        agents = [stack.enter_context(borrow_agent(settings, spaces)) for _ in weight_vectors]
        for agent, weights in zip(agents, weight_vectors, strict=True):
            agent.set_weights(weights)
        yield agents
