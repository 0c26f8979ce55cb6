"""A model's age and latest verdict, which are shown before its orders."""

import logging

import pandas as pd

from a3c_trader.commands.context import RunContext
from a3c_trader.data.prices import PriceData
from a3c_trader.data.providers import download
from a3c_trader.evaluation.verdicts import append_caveats, explain_significance
from a3c_trader.experiments.holdout_registry import count_tests
from a3c_trader.serialization import JsonObject
from a3c_trader.settings import Settings
from a3c_trader.training.model import Model

log = logging.getLogger("a3c_trader")


def report_model_status(context: RunContext, price_data: PriceData) -> JsonObject:
    """Log the age and the verdict of `context.model`. Returns `record` of summary.json."""
    model = context.model
    settings = context.settings
    status = report_model_age(model, price_data)
    log_fallback(model, settings)
    is_network = model.metadata.failed_validation and not settings.run.fallback
    tests = context.holdout_tests[price_data.code]
    for test in reversed(tests):
        if test.model_id == model.content_hash and (outcome := test.get_outcome(is_network)):
            result = outcome.to_significance(count_tests(tests))
            language = settings.run.language
            sentence = explain_significance(result, test.is_portfolio, language)
            sentence = append_caveats(sentence, outcome.caveats, result.verdict, language)
            log.info(f"Its test, {result.period}: {sentence}")
            return status | {
                "first": result.first_date,
                "last": result.last_date,
                "verdict": result.verdict,
                "p_value": result.p_value,
                "looks": result.test_count,
            }
    log.info(f"It has no verdict: nothing here has tested it on unseen bars of {price_data.code}.")
    return status | {"verdict": None}


def log_fallback(model: Model, settings: Settings) -> None:
    """Name the policy that makes the orders, if the network of `model` failed validation."""
    if model.uses_fallback(settings):
        log.info(
            "Its network failed validation, so it follows the baseline policy. "
            "--no_fallback follows the network."
        )
    elif model.metadata.failed_validation:
        log.warning("With --no_fallback, it follows a network that failed validation.")


def report_model_age(model: Model, price_data: PriceData) -> JsonObject:
    """Log and return the age of `model`, in days and in bars of `price_data`."""
    metadata = model.metadata
    created = pd.Timestamp(metadata.created).tz_localize(None)
    day_count = max((download.get_utc_now() - created).days, 0)
    learned_count = price_data.dates.searchsorted(
        pd.Timestamp(metadata.last_training_date), "right"
    )
    bar_count = max(price_data.rows.stop - int(learned_count), 0)
    log.info(
        f"\nThe {metadata.settings['model']} model {model.name} is {day_count:,} "
        f"{'day' if day_count == 1 else 'days'} old. It learned up to "
        f"{metadata.last_training_date}, "
        f"{bar_count:,} {'bar' if bar_count == 1 else 'bars'} ago."
    )
    return {
        "age_days": day_count,
        "learned_until": metadata.last_training_date,
        "bars_since": bar_count,
    }
