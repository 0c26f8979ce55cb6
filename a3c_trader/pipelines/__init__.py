"""The steps that differ between single codes and portfolios, behind one interface."""

from typing import Any

from a3c_trader.pipelines.base import Pipeline
from a3c_trader.pipelines.portfolio import PortfolioPipeline
from a3c_trader.pipelines.single import SinglePipeline
from a3c_trader.settings.scopes import PORTFOLIO, SINGLE, Scope

PIPELINES: dict[Scope, Pipeline[Any]] = {SINGLE: SinglePipeline(), PORTFOLIO: PortfolioPipeline()}
