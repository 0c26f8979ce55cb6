"""The result of a significance test as a sentence, and the next step that it suggests."""

from collections.abc import Sequence

from a3c_trader.data.symbol_matching import format_code_list
from a3c_trader.evaluation.fallback import NETWORK_SUFFIX
from a3c_trader.evaluation.types import (
    HELD,
    IN_SAMPLE,
    NEVER_TRADED,
    ONE_SIDED,
    SIGNIFICANCE_LEVEL,
    SKILL,
    STRESS_LABELS,
    Evaluation,
    PaperEvaluation,
    Significance,
)
from a3c_trader.serialization import JsonObject
from a3c_trader.translations import translate

NO_SKILL = "No evidence of skill: "
CORRECTION = ", corrected for {} tests on these bars"
SENTENCES = {
    "in-sample": "In-sample only: the model has seen these bars, so the metrics prove nothing.",
    "timing": "Skill: its timing beat chance {p}, and it made a profit after costs.",
    "alpha": (
        "Skill: it beat the benchmark after costs, by more than its beta or chance explain {p}."
    ),
}
REASONS = {
    "too early": "too few bars have followed a signal that was written in time.",
    "never traded": "the agent never traded.",
    "held": "the agent took a position and then only held it.",
    "held a sample": "the agent only held one fixed selection of the members.",
    "one side": "the agent only held, on one side at changing sizes {p}.",
    "random": "a monkey trades at random, so even this {p} is chance.",
    "lost": "its timing beat chance {p}, but it lost money after costs.",
    "trailed": "it earned more than its beta {p}, but trailed the benchmark.",
    "chance": "chance explains its timing well enough {p}.",
    "beta": "chance and its beta explain the result well enough {p}.",
}
# What follows a verdict in its own sentence, by the failed stress tests.
STRESS_CAVEATS = {
    ("costs_doubled",): "the profit is gone at doubled costs",
    ("one_bar_late",): "the profit is gone a bar later",
    ("costs_doubled", "one_bar_late"): "the profit is gone at doubled costs or a bar later",
}
INDEX_CAVEAT = "it trailed the index"
BOTH_CAVEATS = "{}, and {}"
SKILL_WITH_CAVEAT = "{}, but {}."
NO_SKILL_WITH_CAVEAT = "{}; also, {}."
SOME_SKILL = "Skill in {count:,} of {runs:,}, after allowing for every try: {names}."
NO_SKILL_IN_ANY = "No evidence of skill in any of these runs."
FALLBACK_HEADING = "Agent (fallback). "
NETWORK_HEADING = "Trained network. "
NEXT_STEPS = {
    "no winner": (
        "Do not pick the best curve: it may be best by chance. Tune with --mode search instead."
    ),
    "test": "Test it on newer bars, or follow it forward with --mode paper.",
    "follow": "Before you risk money, follow it for some months with --mode paper.",
    "fragile": (
        "The profit does not survive doubled costs or a bar's delay. Give your broker's real "
        "costs, and follow it with --mode paper before you risk money."
    ),
    "index": "The index earned more. Follow both with --mode paper before you risk money.",
    "continue": (
        "Keep the account running, and call it before each open. Evidence takes months to build."
    ),
    "costs": "Costs exceed the gross profit. Check them against your broker's, or try a cheaper "
    "market.",
    "more codes": (
        "Do not trade on it. One code has little signal: try --portfolio, or --features."
    ),
    "more data": (
        "Do not trade on it. Try more years, codes or --features, and tune with --mode search."
    ),
    "baseline": "This is a baseline. Set it beside an agent with --mode compare.",
}


def classify_outcome(test: Significance, is_portfolio: bool, is_too_early: bool) -> str:
    """Return the key of `SENTENCES` or `REASONS` that describes `test`."""
    if test.verdict == IN_SAMPLE or test.p_value is None:
        return "in-sample"
    if test.verdict == SKILL:
        return "alpha" if is_portfolio else "timing"
    if is_too_early:
        return "too early"
    if test.position_pattern == NEVER_TRADED:
        return "never traded"
    if test.position_pattern == HELD:
        return "held a sample" if is_portfolio else "held"
    if test.p_value < SIGNIFICANCE_LEVEL:
        if test.is_random:
            return "random"
        return "trailed" if is_portfolio else "lost"
    if test.position_pattern == ONE_SIDED:
        return "one side"
    return "beta" if is_portfolio else "chance"


def explain_significance(
    test: Significance, is_portfolio: bool, language: str = "en", is_too_early: bool = False
) -> str:
    """Return the verdict of `test` as a sentence in `language`."""
    outcome = classify_outcome(test, is_portfolio, is_too_early)
    parts = [SENTENCES[outcome]] if outcome in SENTENCES else [NO_SKILL, REASONS[outcome]]
    sentence = "".join(translate(part, language) for part in parts)
    if test.p_value is None:
        return sentence
    correction = translate(CORRECTION, language) if test.test_count > 1 else ""
    return sentence.format(p=f"(p = {test.p_value:.2g}{correction.format(test.test_count)})")


def explain_verdict(evaluation: Evaluation, language: str = "en") -> str:
    """Return the verdict of `evaluation` as a sentence in `language`."""
    test = evaluation.significance
    sentence = explain_significance(
        test, evaluation.is_portfolio, language, evaluation.is_too_early
    )
    return append_caveats(sentence, evaluation.list_caveats(), test.verdict, language)


def append_caveats(sentence: str, caveats: Sequence[str], verdict: str, language: str) -> str:
    """Return the `sentence` of `verdict`, in `language`, with `Evaluation.list_caveats` in it."""
    failed_tests = tuple(name for name in STRESS_LABELS if name in caveats)
    messages = [STRESS_CAVEATS.get(failed_tests), "index" in caveats and INDEX_CAVEAT]
    clauses = [translate(message, language) for message in messages if message]
    if not clauses:
        return sentence
    text = translate(BOTH_CAVEATS, language).format(*clauses) if clauses[1:] else clauses[0]
    template = SKILL_WITH_CAVEAT if verdict == SKILL else NO_SKILL_WITH_CAVEAT
    return translate(template, language).format(sentence.removesuffix("."), text)


def explain_with_network(evaluation: Evaluation, language: str = "en") -> list[str]:
    """Return the agent's verdict, after that of `evaluation.network` if the agent fell back."""
    if not evaluation.network:
        return [explain_verdict(evaluation, language)]
    return [
        translate(NETWORK_HEADING, language) + explain_verdict(evaluation.network, language),
        translate(FALLBACK_HEADING, language) + explain_verdict(evaluation, language),
    ]


def suggest_next_step(evaluation: Evaluation, language: str = "en") -> str:
    """Return the advice that follows from `evaluation`, in `language`."""
    test = evaluation.significance
    if isinstance(evaluation, PaperEvaluation):
        step = "continue"
    elif test.is_random:
        step = "baseline"
    elif test.verdict == SKILL and STRESS_LABELS.keys() & evaluation.list_caveats():
        step = "fragile"
    elif test.verdict == SKILL:
        step = "index" if evaluation.list_caveats() else "follow"
    else:
        default = "more data" if evaluation.is_portfolio else "more codes"
        outcome = classify_outcome(test, evaluation.is_portfolio, is_too_early=False)
        step = {"in-sample": "test", "lost": "costs", "trailed": "costs"}.get(outcome, default)
    return translate(NEXT_STEPS[step], language)


def list_skilled_runs(rows: Sequence[JsonObject]) -> list[str]:
    """Name the agents and networks with a verdict of SKILL in `rows` of summary.csv."""
    return [
        row["run"] + suffix
        for row in rows
        for column, suffix in (("verdict", ""), ("network_verdict", NETWORK_SUFFIX))
        if row.get(column) == SKILL
    ]


def explain_experiment(rows: Sequence[JsonObject], language: str) -> tuple[str, str]:
    """Return the verdict on the `rows` of summary.csv, and the next step, in `language`."""
    names = list_skilled_runs(rows)
    sentence = translate(SOME_SKILL if names else NO_SKILL_IN_ANY, language)
    step = translate(NEXT_STEPS["follow" if names else "no winner"], language)
    return sentence.format(count=len(names), runs=len(rows), names=format_code_list(names)), step
