"""A broker's keys: where they are read from, and their removal from messages."""

import contextlib
import json
import os
import re
import tempfile
from pathlib import Path
from urllib.parse import quote

from a3c_trader.utils import UserError, retry_on_permission_error

KEYRING_SERVICE = "a3c-trader"
MAX_MESSAGE_LENGTH = 200


class Credentials:
    """The secrets of one account. The demo and the live account have different variables."""

    def __init__(self, broker_name: str, is_live: bool) -> None:
        self.prefix = f"A3C_{broker_name}_{'live' if is_live else 'demo'}_".upper()
        self._secrets: set[str] = set()

    def read_secret(self, name: str) -> str:
        """Return the variable `prefix + name` from the environment, or else from the keyring."""
        variable = self.prefix + name
        value = (os.environ.get(variable) or read_keyring(variable) or "").strip()
        if not value:
            raise UserError(
                f"{variable} is not set. Store it with `python -m keyring set {KEYRING_SERVICE} "
                f"{variable}`, or set it as an environment variable."
            )
        self.add_secret(value)
        if not re.fullmatch(r"[ -~\r\n]+", value):  # Ctrl-V can type a control character instead
            raise UserError(f"{variable} has characters that no key has. Copy it again.")
        return value

    def add_secret(self, value: str) -> None:
        """Have `redact` remove `value`, also as a URL or `repr` escapes it."""
        self._secrets |= {value, quote(value, safe=""), repr(value)[1:-1]}

    def redact(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "[redacted]")
        return text

    def format_message(self, reply: object) -> str:
        """Return the broker's `reply` as one short line, without secrets or signed URLs."""
        text = re.sub(r"https?://\S+", "", self.redact(str(reply)))
        return " ".join(text.split())[:MAX_MESSAGE_LENGTH]


def read_keyring(variable: str) -> str | None:
    """Return `variable` from the system's keyring, or None if there is none or it is locked."""
    import keyring  # deferred, because it probes the system's backends

    with contextlib.suppress(keyring.errors.KeyringError):
        return keyring.get_password(KEYRING_SERVICE, variable)
    return None


def get_private_path(file_name: str) -> Path:
    """Return the path of `file_name` outside --home, which users copy, back up and share."""
    return Path.home() / ".a3c-trader" / "tokens" / file_name


def write_private_json(path: Path, value: object) -> None:
    """Write `value` atomically, to a file that only its owner can read at any time."""
    path.parent.parent.mkdir(exist_ok=True)
    path.parent.mkdir(0o700, exist_ok=True)  # on Windows, this mode sets an inherited ACL
    descriptor, temporary_name = tempfile.mkstemp(dir=path.parent)  # with the mode 0o600
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        json.dump(value, file)
    retry_on_permission_error(Path(temporary_name).replace, path)
