"""The state of an account, for one code, a portfolio and a paper account alike."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Position(NamedTuple):
    """A signed quantity of one code. `entry_price` is None if the user did not give it."""

    quantity: float
    entry_price: float | None


class OrderLimits(NamedTuple):
    """Whether an account may rebalance now, and the turnover that its orders may have."""

    is_rebalance: bool = True
    allowance: float = math.inf


@dataclass(frozen=True)
class AccountState:
    """An account at a close, as its ledger reports it.

    Attributes:
        cash: The cash, which excludes the unrealised profit of derivatives.
        positions: The open positions, by code.
        initial_equity: The equity that losses are measured from, or None for a new account.
        is_closed: Whether the account has reached its loss limit, and may only exit positions.
        unlisted_quantities: By code, the part of a position that cannot be sold until it is listed.
        limits: The limits that follow from its earlier trades, or None if those are not known.
    """

    cash: float
    positions: Mapping[str, Position] = field(default_factory=dict)
    initial_equity: float | None = None
    is_closed: bool = False
    unlisted_quantities: Mapping[str, float] = field(default_factory=dict)
    limits: OrderLimits | None = None
