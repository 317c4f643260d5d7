"""Clients that behave worse than an HTTP library would let them."""

import json
import socket
from urllib.parse import urlsplit

ENDLESS = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True}
"""With enough samples, far more work than any test waits for."""


def connect(server, receive_buffer=None):
    address, connection = urlsplit(server.url), socket.socket()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.settimeout(120)
    connection.connect((address.hostname, address.port))
    return connection


def head(*headers):
    lines = ["POST /v1/completions HTTP/1.1", "Host: localhost", *headers, "", ""]
    return "\r\n".join(lines).encode()


def start_request(server, body, **options):
    connection, content = connect(server, **options), json.dumps(body).encode()
    connection.sendall(head(f"Content-Length: {len(content)}", "Connection: close") + content)
    return connection


def read_all(connection):
    with connection, connection.makefile("rb") as file:
        return file.read().decode()


def events(response):
    """The JSON of a streamed reply's events."""
    *payloads, done = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    assert done == "[DONE]"
    return [json.loads(payload) for payload in payloads]
