"""The reference pages agree with the declarations."""

import msgspec
import pytest

from a3c_trader.evaluation import types
from a3c_trader.report import summary
from a3c_trader.settings.reference import build_reference
from a3c_trader.training import summary as training_summary
from tests.helpers import ROOT

# These group other keys, or exist only in a search's temporary trials.
UNSERIALIZED_KEYS = {"significance", "variants", "evaluation", "task_evaluation", "trial", "margin"}


def test_the_settings_page_is_current():
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == build_reference() + "\n"


@pytest.mark.parametrize("module", [summary, types, training_summary])
def test_the_summary_page_names_every_key(module):
    page = (ROOT / "docs/summary.md").read_text(encoding="utf-8")
    structs = [value for value in vars(module).values() if isinstance(value, msgspec.StructMeta)]
    keys = {key for struct in structs for key in struct.__struct_encode_fields__}
    assert len(keys) > 10
    assert not {key for key in keys - UNSERIALIZED_KEYS if f"`{key}`" not in page}
