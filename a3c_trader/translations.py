"""Translation of user-facing messages through gettext catalogs.

The English text is the message id. The `.po` files are parsed at run time, so there is no
compiled `.mo` file to build or to keep up to date.
"""

import functools
from pathlib import Path

SOURCE_LANGUAGE = "en"
LOCALE_DIRECTORY = Path(__file__).with_name("locale")


def translate(message: str, language: str) -> str:
    """Return the English `message` in `language`, or unchanged if it has no translation."""
    if language == SOURCE_LANGUAGE:
        return message
    return load_catalog(language).get(message, message)


@functools.cache
def load_catalog(language: str) -> dict[str, str]:
    """Return the translations for `language` by message id, or {} if it has no catalog."""
    path = LOCALE_DIRECTORY / language / "LC_MESSAGES" / "messages.po"
    if not path.is_file():
        return {}
    import polib

    catalog = polib.pofile(str(path), encoding="utf-8")
    return {entry.msgid: entry.msgstr for entry in catalog.translated_entries()}
