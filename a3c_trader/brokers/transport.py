"""The HTTP session through which every request with a key passes."""

from collections.abc import Collection
from typing import Any
from urllib.parse import urlsplit

import requests

from a3c_trader.brokers.types import RejectedError

REQUEST_TIMEOUT_SECONDS = 30.0
RETRY_DELAYS_SECONDS = (2.0, 5.0, 15.0, 30.0)


class RestrictedSession(requests.Session):
    """Sends only to `origins`, follows no redirect, and takes no proxy from the environment.

    Attributes:
        last_response: The reply to the latest request, or None if it had none.
        has_earlier_write: Whether a request before that, other than GET, had a successful status.
    """

    def __init__(self, origins: Collection[str]) -> None:
        super().__init__()
        self.origins = frozenset(origins)
        self.trust_env = False
        self.clear_history()

    def clear_history(self) -> None:
        self.last_response: requests.Response | None = None
        self.has_earlier_write = False

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        if self.last_response is not None and self.last_response.request.method != "GET":
            self.has_earlier_write |= self.last_response.ok
        self.last_response = None
        origin = get_origin(request.url or "")
        if origin not in self.origins:
            raise RejectedError(f"A request to {origin} was blocked: it is not the account's host.")
        self.last_response = super().send(request, **options | {"allow_redirects": False})
        return self.last_response


def get_origin(url: str) -> str:
    """Return the scheme, host and port of `url`."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}".lower()
