"""A loopback file server with the validators and ranges of raw.githubusercontent.com."""

import contextlib
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FileHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        name = self.path.rpartition("/")[2]
        path = server.directory / name
        fault = (server.faults.get(name) or [None]).pop(0)
        if isinstance(fault, int):
            return self.send_reply(name, fault)
        if self.path.startswith("/moved/"):
            return self.send_reply(name, 302, {"Location": f"/{name}"})
        if not path.exists():
            return self.send_reply(name, 404, body=b"404: Not Found")
        body = fault if isinstance(fault, bytes) else path.read_bytes()
        etag = f'"{hashlib.sha256(body).hexdigest()}"'
        headers = {"ETag": etag, **server.extra_headers}
        if self.headers["If-None-Match"] == etag:
            return self.send_reply(name, 304, headers)
        status = 200
        is_current = self.headers["If-Range"] in (None, etag) or fault == "ignore If-Range"
        if self.headers["Range"] and is_current and fault != "ignore Range":
            offset = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
            if offset >= len(body):
                return self.send_reply(name, 416)
            headers["Content-Range"] = f"bytes {offset}-{len(body) - 1}/{len(body)}"
            status, body = 206, body[offset:]
        self.send_reply(name, status, headers, body, is_truncated=fault == "truncate")

    def send_reply(self, name, status, headers=None, body=b"", is_truncated=False):
        sent_body = body[: len(body) // 2] if is_truncated else body
        self.server.replies.append((name, status, len(sent_body)))
        self.send_response(status)
        for header, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(header, str(value))
        self.end_headers()
        self.wfile.write(sent_body)
        self.close_connection = is_truncated


@contextlib.contextmanager
def serve_directory(directory):
    """Yield a server of `directory` at its `url`, which records its `replies`.

    `faults` lists, by file name, what happens to its next requests: a status, another body,
    "truncate", "ignore Range" or "ignore If-Range".
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), FileHandler) as server:
        server.directory = directory
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.faults = {}
        server.extra_headers = {}
        server.replies = []  # (file name, status, bytes of the body)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
