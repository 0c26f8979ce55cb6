"""Calls to Korea Investment's Open API: the token, the rate limit, errors and paging."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from functools import cached_property

import pandas as pd
import requests

from a3c_trader.brokers.credentials import Credentials, get_private_path, write_private_json
from a3c_trader.brokers.transport import (
    REQUEST_TIMEOUT_SECONDS,
    RETRY_DELAYS_SECONDS,
    RestrictedSession,
)
from a3c_trader.brokers.types import BrokerError, Clock, PrematureOrderError, RejectedError
from a3c_trader.serialization import JsonObject
from a3c_trader.utils import UserError

DEMO_ORIGIN = "https://openapivts.koreainvestment.com:29443"
LIVE_ORIGIN = "https://openapi.koreainvestment.com:9443"
API_PATH = "/uapi/domestic-stock/v1/"
SEOUL_OFFSET = pd.Timedelta(hours=9)
RATE_LIMIT_CODE = "EGW00201"
INVALID_TOKEN_CODES = ("EGW00121", "EGW00123")
TOKEN_RATE_LIMIT_CODE = "EGW00133"
BEFORE_OPEN_CODE = "40570000"  # of the demo host
# Of the systems in front of the ledger, which may fail after they have forwarded an order.
GATEWAY_CODE_PREFIXES = ("EGW", "IGW", "OPS", "900")  # 90020000 is the demo host's timeout
TOKEN_ISSUE_INTERVAL_SECONDS = 61.0
TOKEN_EXPIRY_MARGIN = pd.Timedelta(minutes=5)
CALL_INTERVAL_MARGIN = 1.05
MAX_PAGE_COUNT = 200


class NotProcessedError(RejectedError):
    """The gateway stopped the call before the ledger, so even an order can be repeated."""


class KisConnection:
    """The demo host, or with `is_live` the live one, at no more than `call_rate` calls a second."""

    def __init__(
        self, credentials: Credentials, is_live: bool, clock: Clock, call_rate: float
    ) -> None:
        self.credentials = credentials
        self.is_live = is_live
        self.clock = clock
        self.origin = LIVE_ORIGIN if is_live else DEMO_ORIGIN
        self.session = RestrictedSession([self.origin])
        self.call_interval_seconds = CALL_INTERVAL_MARGIN / (
            call_rate if is_live else min(call_rate, 1.0)
        )
        self.last_call_time = clock.get_time()  # a previous command may have just called
        self._keys = {
            "appkey": credentials.read_secret("KEY"),
            "appsecret": credentials.read_secret("SECRET"),
        }
        digest = hashlib.sha256(f"{self.origin} {self._keys}".encode()).hexdigest()
        self.token_path = get_private_path(f"kis-{digest[:16]}.json")

    @cached_property
    def _token(self) -> str:
        """The cached token, or a new one. Each issue sends the account's owner a notice."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            fields = json.loads(self.token_path.read_bytes())
            if self.clock.get_time() < pd.Timestamp(fields["expires_at"]) - TOKEN_EXPIRY_MARGIN:
                self.credentials.add_secret(fields["token"])
                return str(fields["token"])
        return self.issue_token()

    def issue_token(self) -> str:
        body = {"grant_type": "client_credentials", **self._keys}
        response, reply = self.send_request("POST", "/oauth2/tokenP", {}, body)
        if reply.get("error_code") == TOKEN_RATE_LIMIT_CODE:
            self.clock.sleep(TOKEN_ISSUE_INTERVAL_SECONDS)
            response, reply = self.send_request("POST", "/oauth2/tokenP", {}, body)
        if not (token := reply.get("access_token")):
            reason = self.credentials.format_message(reply.get("error_description", ""))
            if response.status_code >= 500:
                raise BrokerError(f"kis issued no token: HTTP {response.status_code} {reason}.")
            raise UserError(
                f"kis issued no token: {reason} Check {self.credentials.prefix}KEY and "
                f"{self.credentials.prefix}SECRET."
            )
        self.credentials.add_secret(token)
        expiry_time = pd.Timestamp(reply["access_token_token_expired"]) - SEOUL_OFFSET
        write_private_json(self.token_path, {"token": token, "expires_at": str(expiry_time)})
        return str(token)

    def send_request(
        self, method: str, path: str, headers: Mapping[str, str], fields: Mapping[str, str]
    ) -> tuple[requests.Response, JsonObject]:
        """Send one request, a whole interval after the previous reply. Return its JSON too."""
        wait_seconds = self.call_interval_seconds + self.clock.get_seconds_until(
            self.last_call_time
        )
        self.clock.sleep(min(max(wait_seconds, 0.0), self.call_interval_seconds))
        try:
            response = self.session.request(
                method,
                self.origin + path,
                headers={"content-type": "application/json; charset=utf-8", **headers},
                params=fields if method == "GET" else None,
                data=json.dumps(fields) if method == "POST" else None,
                timeout=REQUEST_TIMEOUT_SECONDS,
            )
        except requests.RequestException as error:  # whose text can have a header or the account
            raise BrokerError(f"kis did not reply ({type(error).__name__}).") from None
        finally:
            self.last_call_time = self.clock.get_time()
        with contextlib.suppress(ValueError):
            if isinstance(reply := json.loads(response.content), dict):
                return response, reply
        raise BrokerError(f"kis replied with HTTP {response.status_code} and no result.")

    def call_once(
        self, method: str, path: str, tr_id: str, fields: Mapping[str, str], is_continued: bool
    ) -> tuple[JsonObject, bool]:
        """Return the reply, and whether another page follows it."""
        headers = self._keys | {
            "authorization": f"Bearer {self._token}",
            # The demo's transaction ids start with V, except for those of quotations.
            "tr_id": tr_id if self.is_live or tr_id.startswith("F") else f"V{tr_id[1:]}",
            "tr_cont": "N" if is_continued else "",
            "custtype": "P",
        }
        response, reply = self.send_request(method, API_PATH + path, headers, fields)
        if reply.get("rt_cd") == "0":
            return reply, response.headers.get("tr_cont") in ("F", "M")
        code = str(reply.get("msg_cd", ""))
        reason = self.credentials.format_message(f"{reply.get('msg1', '')} ({code})")
        message = f"kis replied: {reason}"
        if code in INVALID_TOKEN_CODES:
            self.token_path.unlink(missing_ok=True)
            del self._token
        if code in (RATE_LIMIT_CODE, *INVALID_TOKEN_CODES):
            raise NotProcessedError(message)
        if code == BEFORE_OPEN_CODE:
            raise PrematureOrderError(message)
        is_rejected = response.status_code == 200 and code and code[:3] not in GATEWAY_CODE_PREFIXES
        raise (RejectedError if is_rejected else BrokerError)(message)

    def call(
        self,
        method: str,
        path: str,
        tr_id: str,
        fields: Mapping[str, str],
        is_continued: bool = False,
    ) -> tuple[JsonObject, bool]:
        """Like `call_once`, with retries. A POST that may have been processed is not repeated."""
        for delay_seconds in RETRY_DELAYS_SECONDS:
            try:
                return self.call_once(method, path, tr_id, fields, is_continued)
            except BrokerError as error:
                if method != "GET" and not isinstance(error, NotProcessedError):
                    raise
            self.clock.sleep(delay_seconds)
        return self.call_once(method, path, tr_id, fields, is_continued)

    def fetch_pages(self, path: str, tr_id: str, fields: Mapping[str, str]) -> Iterator[JsonObject]:
        cursor = {"CTX_AREA_FK100": "", "CTX_AREA_NK100": ""}
        for page_index in range(MAX_PAGE_COUNT):
            reply, has_more = self.call("GET", path, tr_id, {**fields, **cursor}, page_index > 0)
            yield reply
            if not has_more:
                return
            cursor = {name: reply[name.lower()] for name in cursor}
        raise BrokerError(f"kis's reply to {path} has over {MAX_PAGE_COUNT} pages.")
