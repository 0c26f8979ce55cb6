"""Compiled copies between a portfolio's (accounts, codes) arrays and its position records."""

from typing import NamedTuple

import numpy as np

from a3c_trader.backtesting.fill_rules import compile_kernel


class PositionArrays(NamedTuple):
    """The attributes of `PortfolioSimulator` that have shape (accounts, codes)."""

    lots: np.ndarray
    entry_prices: np.ndarray
    locked_lots: np.ndarray
    delisted_lots: np.ndarray
    is_pending: np.ndarray


@compile_kernel
def gather_positions(
    arrays: PositionArrays,
    is_unrequested: np.ndarray,
    account_indices: np.ndarray,
    code_indices: np.ndarray,
    positions: np.ndarray,
) -> np.ndarray:
    """Fill `positions`, and return the indices in it of the requested ones.

    Each account has its requested `code_indices`, and then those of `is_unrequested`.
    `account_indices` must be sorted.
    """
    requested_indices = np.empty(len(code_indices), np.int64)
    request_index = 0
    position_index = 0
    for account_index in range(len(is_unrequested)):
        first_index = position_index
        while request_index < len(code_indices) and account_indices[request_index] == account_index:
            positions[position_index].code = code_indices[request_index]
            requested_indices[request_index] = position_index
            request_index += 1
            position_index += 1
        for code_index, is_included in enumerate(is_unrequested[account_index]):
            if is_included:
                positions[position_index].code = code_index
                position_index += 1
        for position in positions[first_index:position_index]:
            position.account = account_index
            position.lots = arrays.lots[account_index, position.code]
            position.entry = arrays.entry_prices[account_index, position.code]
            position.locked = arrays.locked_lots[account_index, position.code]
    if request_index < len(code_indices):
        raise ValueError("account_indices is not sorted.")
    return requested_indices


@compile_kernel
def assign_bars(positions: np.ndarray, bar_indices: np.ndarray, is_delisted: np.ndarray) -> None:
    """Point `positions` at their codes' previous and current `bar_indices`, of (2, codes)."""
    for position in positions:
        position.before = bar_indices[0, position.code]
        position.row = bar_indices[1, position.code]
        position.gone = is_delisted[position.code]


@compile_kernel
def scatter_positions(positions: np.ndarray, arrays: PositionArrays) -> None:
    """Write the filled `positions` into `arrays`. A delisted one keeps its entry price."""
    for position in positions:
        cell = position.account, position.code
        arrays.lots[cell] = position.lots
        arrays.locked_lots[cell] = position.locked
        arrays.is_pending[cell] |= position.pending
        if position.gone:
            arrays.delisted_lots[cell] -= position.filled
        else:
            arrays.entry_prices[cell] = position.entry


@compile_kernel
def assign_substitutes(
    codes: np.ndarray, is_retainable: np.ndarray, constituents: np.ndarray, keys: np.ndarray
) -> None:
    """Replace, in each account's row of `codes`, those that are not retainable.

    The replacements are the `constituents` that the row lacks, by ascending `keys` of shape
    (accounts, constituents). If none is left, it is the last index of `is_retainable`.
    """
    code_keys = np.empty(len(is_retainable), np.float32)
    for account_index, account_codes in enumerate(codes):
        code_keys[:] = np.inf
        for index, code in enumerate(constituents):
            code_keys[code] = keys[account_index, index]
        for code in account_codes:
            code_keys[code] = np.inf
        for index, code in enumerate(account_codes):
            if is_retainable[code]:
                continue
            substitute = len(code_keys) - 1
            min_key = np.float32(np.inf)
            for candidate, key in enumerate(code_keys):
                if key < min_key:
                    substitute, min_key = candidate, key
            account_codes[index] = substitute
            code_keys[substitute] = np.inf
