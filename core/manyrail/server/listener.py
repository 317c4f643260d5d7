"""The server's socket, on a TCP port or a Unix path."""

import contextlib
import errno
import shlex
import socket
from collections.abc import Iterator
from pathlib import Path

from manyrail.sdk.errors import SettingsError
from manyrail.server.settings import ServerSettings
from manyrail.server.tls import load_tls_context

BACKLOG = 4096


class Listener:
    """Binds before the model loads, to fail early, and refuses connections until `listen`."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self.tls_context = load_tls_context(settings)
        with self._as_settings_error():
            self.socket = _bind_unix(Path(settings.uds)) if settings.uds else _bind_tcp(settings)

    @property
    def ip_address(self) -> str | None:
        """None for a Unix socket."""
        return None if self._settings.uds else self.socket.getsockname()[0]

    @property
    def url(self) -> str:
        """What a client puts before a route."""
        authority = "localhost"
        if not self._settings.uds:
            host, port = self.socket.getsockname()[:2]
            authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        scheme = "https" if self.tls_context else "http"
        return f"{scheme}://{authority}{self._settings.path_prefix}"

    @property
    def location(self) -> str:
        return f"unix:{self._settings.uds}" if self._settings.uds else self.url

    def curl_options(self) -> str:
        """Returns what curl needs to connect, each option with a space before it."""
        options = ""
        if self._settings.uds:
            options += f" --unix-socket {shlex.quote(self._settings.uds)}"
        if self.tls_context:
            options += " --insecure"  # a certificate seldom names the address that is bound
        if self._settings.ssl_cert_reqs:
            options += ' --cert "$CLIENT_PEM"'
        return options

    def listen(self) -> None:
        with self._as_settings_error():  # another process may have taken the port by now
            self.socket.listen(BACKLOG)

    def close(self) -> None:
        self.socket.close()
        if self._settings.uds:
            with contextlib.suppress(OSError):
                _remove_if_stale(Path(self._settings.uds))  # a successor may have it already

    @contextlib.contextmanager
    def _as_settings_error(self) -> Iterator[None]:
        try:
            yield
        except (OSError, TypeError) as error:
            address = self._settings.uds or f"{self._settings.host}:{self._settings.port}"
            raise SettingsError(f"cannot listen on {address}: {error}") from None


def _bind_tcp(settings: ServerSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    tcp_socket = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    tcp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Connections inherit it: the kernel drops one whose client has stopped reading.
        timeout_ms = int(settings.client_timeout * 1000)
        tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
    return _bind(tcp_socket, (settings.host, settings.port))


def _bind_unix(path: Path) -> socket.socket:
    if path.exists() and not path.is_socket():
        raise FileExistsError("it exists, and is not a socket")
    _remove_if_stale(path)
    return _bind(socket.socket(socket.AF_UNIX), str(path))


def _bind(unbound: socket.socket, address: str | tuple[str, int]) -> socket.socket:
    try:
        unbound.bind(address)
    except BaseException:
        unbound.close()
        raise
    return unbound


def _remove_if_stale(path: Path) -> None:
    """Removes a socket file that no process has bound."""
    # A stream would be refused by a server that is still loading, too. A datagram is refused only
    # if nothing is bound; otherwise it is of the wrong type.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
            path.unlink(missing_ok=True)
