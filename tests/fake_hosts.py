"""A simulated clock, and loopback servers that stand for a broker's hosts.

Every request is rerouted before a socket is opened, so the product's own URLs are under test. As a
second barrier, a connection to any other address fails.
"""

import json
import socket
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pandas as pd
from requests.adapters import HTTPAdapter

from a3c_trader.brokers.types import Clock
from a3c_trader.data.providers import download

LOOPBACK = "127.0.0.1"
TIME_HEADER = "X-Simulated-Time"  # so that a client in another process can move the servers' clock


class Killed(BaseException):
    """Ends a command as SIGKILL would: the product has no handler for it."""


class SimulatedClock:
    def __init__(self, now):
        self.now = pd.Timestamp(now)

    def sleep(self, seconds):
        self.now += pd.Timedelta(seconds=seconds)

    def install(self, monkeypatch):
        monkeypatch.setattr(download, "get_utc_now", lambda: self.now)
        monkeypatch.setattr(Clock, "sleep", lambda _, seconds: self.sleep(seconds))
        return self

    def install_in_ccxt(self, monkeypatch):
        from ccxt.base import exchange

        functions = {"time": lambda: self.now.timestamp(), "sleep": self.sleep}
        functions["time_ns"] = lambda: self.now.value
        monkeypatch.setattr(exchange, "time", SimpleNamespace(**vars(exchange.time) | functions))


@dataclass
class Request:
    method: str
    path: str
    query: str
    headers: dict  # with names in lower case
    body: str
    time: pd.Timestamp

    @property
    def parameters(self):
        if self.body.startswith("{"):
            return json.loads(self.body)
        return dict(parse_qsl(f"{self.query}&{self.body}", keep_blank_values=True))


class RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def serve_request(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        headers = {name.lower(): value for name, value in self.headers.items()}
        time = pd.Timestamp(int(self.headers[TIME_HEADER]))
        reply = self.server.host.serve(
            Request(self.command, url.path, url.query, headers, body, time)
        )
        if reply is None:
            self.close_connection = True
            return
        status, content, *extra_headers = reply
        content = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response_only(status)
        for name, value in {"Content-Length": len(content), **dict(*extra_headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_DELETE = serve_request


class FakeHost:
    """A server whose `choose_fault(request)` may return a fault's name, or a whole reply.

    `lost_request` and `error_before` strike before the request has any effect, and `lost_reply` and
    `error_after` after it.
    """

    def __init__(self):
        self.requests = []
        self.choose_fault = lambda request: None
        self.server = ThreadingHTTPServer((LOOPBACK, 0), RequestHandler)
        self.server.host = self
        self.port = self.server.server_port
        threading.Thread(target=self.server.serve_forever, args=[0.005], daemon=True).start()

    def close(self):
        self.server.shutdown()
        self.server.server_close()

    def serve(self, request):
        self.requests.append(request)
        fault = self.choose_fault(request)
        if isinstance(fault, tuple):
            return fault
        if fault == "rate_limit":
            return self.rate_limit_reply
        reply = None if fault in ("lost_request", "error_before") else self.handle(request)
        if fault in ("error_before", "error_after"):
            return self.error_reply
        return None if fault == "lost_reply" else reply

    def inject_fault(self, fault, condition, count=1):
        """Have the next `count` requests that meet `condition` suffer `fault`."""
        faults = [fault] * count
        self.choose_fault = lambda request: faults.pop() if faults and condition(request) else None

    @property
    def writes(self):
        """The requests that place or cancel an order."""
        return [r for r in self.requests if r.method != "GET" and "order" in r.path]


def route_requests(monkeypatch, ports_by_origin, on_step=lambda: None):
    """Send the requests for each origin to its loopback port, between two calls of `on_step`."""
    send = HTTPAdapter.send
    connect = socket.socket.connect

    def send_to_loopback(adapter, request, **options):
        url = urlsplit(request.url)
        port = ports_by_origin[f"{url.scheme}://{url.netloc}"]
        request = request.copy()
        request.url = url._replace(scheme="http", netloc=f"{LOOPBACK}:{port}").geturl()
        request.headers[TIME_HEADER] = str(download.get_utc_now().as_unit("ns").value)
        on_step()
        response = send(adapter, request, **options | {"proxies": {}})
        on_step()
        return response

    def connect_to_loopback(connection, address):
        assert connection.family == getattr(socket, "AF_UNIX", None) or address[0] == LOOPBACK
        return connect(connection, address)

    monkeypatch.setattr(HTTPAdapter, "send", send_to_loopback)
    monkeypatch.setattr(socket.socket, "connect", connect_to_loopback)
