"""Upgrades of old saved files and retired settings. No other module knows an old format.

Each function takes a file's parsed JSON or TOML, and returns it as the current release writes it.
"""

import datetime as dt
import math
from collections.abc import Callable

from a3c_trader.serialization import JsonObject
from a3c_trader.settings.scopes import PORTFOLIO, get_scope
from a3c_trader.utils import UserError

MODEL_FORMAT = 5
LOG_FORMAT = 1
JOURNAL_FORMAT = 3  # which added only fields whose defaults are right for format 2
RETIRED_SETTINGS = (
    "accounts",
    "checkpoint_slack",
    "drift_doubt",
    "forecast_weight",
    "lr_decay",
    "recurrent_gain",
    "sparsity",
    "sparsity_warm_up",
    "trace_decay",
)
FORMAT_1_RESCALED_SETTINGS = ("risk_aversion", "entropy_weight")
FORMAT_1_DEFAULT_CASH = 1e8
FORMAT_1_DEFAULT_SECONDS = 45.0
FORMAT_1_REPLAY_DELAY = dt.timedelta(days=30)  # a signal that was later than this is a replay
FORMAT_3_HORIZON_COUNT = 3
FORMAT_4_MEMBERS_PER_POSITION = 10


class NewerFormatError(Exception):
    """The file was written by a later release."""


def validate_not_retired(name: str) -> None:
    """Raise UserError if the flag or keyword `name` is a retired setting."""
    if name in RETIRED_SETTINGS:
        raise UserError(f"--{name} is no longer a setting. Leave it out.")


def migrate_settings(values: JsonObject) -> JsonObject:
    """Return the saved setting `values` without the retired ones."""
    return {name: value for name, value in values.items() if name not in RETIRED_SETTINGS}


def read_format(fields: JsonObject, latest_format: int) -> int:
    """Return the format number in `fields`, or raise NewerFormatError above `latest_format`."""
    if fields["format"] > latest_format:
        raise NewerFormatError
    return fields["format"]


def migrate_model(fields: JsonObject) -> JsonObject:
    """Upgrade the `fields` of a model.json."""
    format_number = read_format(fields, MODEL_FORMAT)
    fields = fields | {"settings": migrate_settings(fields["settings"])}
    if format_number == 1:
        fields = migrate_format_1_model(fields)
    if format_number <= 2:  # whose updates had no other objective
        fields["settings"]["objective"] = "forecast"
    if format_number <= 3:  # whose constituents included every kind of marcap's shares
        fields["settings"]["standard_exclusions"] = False
        if get_scope(fields["settings"]) is PORTFOLIO:
            fields["spaces"] = fields["spaces"] | {"horizons": FORMAT_3_HORIZON_COUNT}
    if format_number <= 4:
        fields["settings"]["members_per_position"] = FORMAT_4_MEMBERS_PER_POSITION
    training = fields.get("training")
    if training and "progress" not in training:
        training["progress"] = estimate_progress(training, fields["settings"])
    return fields


def migrate_format_1_model(fields: JsonObject) -> JsonObject:
    settings = fields["settings"]
    if fields["codes"]:  # these were in other units, so an update takes today's defaults
        settings = {k: v for k, v in settings.items() if k not in FORMAT_1_RESCALED_SETTINGS}
    # The default cash was stored as if it had been given. It stays unless it is too large to trade.
    if settings.get("balance") == FORMAT_1_DEFAULT_CASH:
        fields = fields | {"usual_balance": settings.pop("balance")}
    if environment_id := settings.get("env"):
        settings["env"] = environment_id.replace("pomdp:", "a3c_trader.tasks:")
    return fields | {"settings": settings, "windowed": True}


def estimate_progress(training: JsonObject, settings: JsonObject) -> float:
    """Return the fraction of the budget in `settings` that `training` has spent."""
    max_steps = settings.get("steps")
    default_seconds = math.inf if max_steps else FORMAT_1_DEFAULT_SECONDS
    step_fraction = training["steps"] / (max_steps or math.inf)
    time_fraction = training["seconds"] / (settings.get("max_seconds") or default_seconds)
    return min(max(step_fraction, time_fraction), 1.0)


def migrate_summary(
    fields: JsonObject, read_costs: Callable[[str], JsonObject | None]
) -> JsonObject:
    """Upgrade the `fields` of a summary.json. `read_costs` rebuilds a code's cost rates."""
    read_format(fields, LOG_FORMAT)
    test = fields.get("test")
    if not test or "test_kind" in fields:
        return fields
    if "mean_return" in test:
        return fields | {"test_kind": "task"}
    kind = "portfolio" if "beta" in test else "single"
    if "conduct" not in test:
        test = test | {"conduct": "traded" if test["agent"]["trades"] > 1 else "held"}
    return fields | {
        "test_kind": f"paper_{kind}" if fields["mode"] == "paper" else kind,
        "test": {"at_random": fields["model"] == "monkey"} | test,
        "costs": fields.get("costs") or read_costs(fields["code"]),
    }


def migrate_journal_entry(fields: JsonObject) -> JsonObject:
    """Upgrade the `fields` of one line of a journal.jsonl."""
    if read_format(fields, JOURNAL_FORMAT) == 1:
        fields = migrate_format_1_journal_entry(fields)
    return fields | {"flags": migrate_settings(fields["flags"])}


def migrate_format_1_journal_entry(fields: JsonObject) -> JsonObject:
    """Move the orders out of the positions, and finalize the applied corporate actions."""
    account = fields["account"]
    signal = fields["signal"]
    order_fields = {"date": account["date"], "written_at": "", "late": False}
    if signal:
        written_at = dt.datetime.fromisoformat(signal["written_at"]).replace(tzinfo=None)
        delay = written_at - dt.datetime.fromisoformat(signal["date"])
        is_replay = signal["late"] and delay > FORMAT_1_REPLAY_DELAY
        signal = signal | {"replay": is_replay}
        order_fields["written_at"] = signal["written_at"]
        order_fields["late"] = signal["late"] and not is_replay
    orders = [
        {"code": code, "quantity": line["order"], **order_fields}
        for code, line in account["lines"].items()
        if line["order"]
    ]
    bars = []
    for bar in fields["days"]:
        # A split or a dividend left only an event without a price. A sold code left no close.
        final_codes = {
            code
            for _, code, _, price, _ in bar["events"]
            if not price or code not in account["lines"]
        }
        bars.append(bar | {"final": sorted(final_codes)})
    account = account | {"opened": account["date"], "orders": orders}
    return fields | {"days": bars, "account": account, "signal": signal}


def migrate_batch_plan(fields: JsonObject) -> JsonObject:
    """Upgrade a batch.json that does not say which dates were given as "today": any may be."""
    return {"today": ["start_date", "end_date", "holdout"]} | fields
