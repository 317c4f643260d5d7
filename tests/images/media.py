"""Image files, the parts that carry them, and a host on loopback that serves them."""

import base64
import contextlib
import io
import socketserver
import threading
from http.server import BaseHTTPRequestHandler


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def image_part(image):
    return url_part(data_url(encoded(image)))


def text_part(text):
    return {"type": "text", "text": text}


def user(*parts):
    return {"role": "user", "content": list(parts)}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self)
        with contextlib.suppress(OSError):
            self.server.routes.get(self.path, reply(status=404))(self)

    def log_message(self, *_):
        pass


def reply(body=b"", status=200, **headers):
    """A route. Without a `Content_Length`, the body ends with the connection."""

    def send(handler):
        handler.send_response(status)
        for name, value in headers.items():
            handler.send_header(name.replace("_", "-"), value)
        handler.end_headers()
        handler.wfile.write(body)

    return send


class Stall:
    """A route that begins its reply, and then waits until the client hangs up."""

    def __init__(self):
        self.entered = threading.Semaphore(0)
        self.left = threading.Semaphore(0)

    def __call__(self, handler):
        reply(b"\x89PNG")(handler)
        self.entered.release()
        with contextlib.suppress(OSError):
            handler.rfile.read()
        self.left.release()


@contextlib.contextmanager
def image_host():
    """Yields a server, with `routes` to fill in and the `requests` that it has had."""

    class Host(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 64

    with Host(("127.0.0.1", 0), _Handler) as host:
        host.routes = {}
        host.requests = []
        host.url = f"http://127.0.0.1:{host.server_address[1]}"
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        yield host
        host.shutdown()
