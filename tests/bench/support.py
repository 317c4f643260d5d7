"""A server that says what a test tells it to, and the command line as a user runs it."""

import contextlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MANYRAIL = [sys.executable, "-m", "manyrail"]
DONE = b"data: [DONE]\n\n"


def manyrail(*arguments, **options):
    command = [*MANYRAIL, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, **options)


def event(**fields):
    return f"data: {json.dumps(fields, ensure_ascii=False)}\r\n\r\n".encode()


def text(piece, finish_reason=None):
    return event(choices=[{"text": piece, "finish_reason": finish_reason}])


def delta(finish_reason=None, **fields):
    return event(choices=[{"delta": fields, "finish_reason": finish_reason}])


def refusal(status, message):
    return status, [json.dumps({"error": {"message": message}}).encode()]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200, [json.dumps({"data": [{"id": self.server.model}]}).encode()])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"path": self.path, "headers": dict(self.headers)})
        self._send(*self.server.answer(body))

    def _send(self, status, pieces):
        self.send_response(status)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            for piece in pieces:
                self.wfile.write(piece)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


@contextlib.contextmanager
def scripted_server(answer, model="scripted"):
    """`answer(body)` gives a status and the pieces of the reply. `.requests` keeps the bodies."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.model, server.requests = answer, model, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
