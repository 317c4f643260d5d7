"""Downloads images, without letting a request reach what lies behind the server."""

import asyncio
import socket
import zlib
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from manyrail.media.addresses import is_public, parse_address
from manyrail.media.errors import check_num_bytes
from manyrail.sdk.errors import RequestError

_MAX_REDIRECTS = 5
_MAX_URL_CHARS = 16_384
_NUM_RESOLVER_THREADS = 64
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_HEADERS = {
    "Accept": "image/jpeg, image/png, image/webp, image/gif, */*;q=0.1",
    "Accept-Encoding": "identity",
    "User-Agent": "Manyrail",
}
# The same for a private host, an unknown one and a closed port, so that none can be told apart.
_UNREACHABLE = "the URL cannot be fetched: its host is not public, or does not answer"


class Fetcher:
    """Fetches from public addresses or, given `allowed_hosts`, from those hosts alone.

    The operator has named those, so they may be private.
    """

    def __init__(
        self, allowed_hosts: Collection[str], max_bytes: int, timeout_seconds: float
    ) -> None:
        self._allowed_hosts = set(map(_normalize_host, allowed_hosts))
        self._max_bytes = max_bytes
        self._timeout_seconds = timeout_seconds
        self._resolver = _Resolver()

    async def fetch(self, url: str, charge: Callable[[int], None]) -> bytes:
        """Returns the file. `charge` is told of the bytes as they come, and may raise."""
        try:
            async with asyncio.timeout(self._timeout_seconds), self._new_session() as session:
                return await self._follow_redirects(session, url, charge)
        except TimeoutError:
            raise RequestError(
                f"the URL took over {self._timeout_seconds:g} s to fetch (media_fetch_timeout)"
            ) from None
        except aiohttp.ClientPayloadError:
            raise RequestError("the download was cut short") from None
        except aiohttp.ClientConnectorCertificateError:  # only an allowed address gets so far
            raise RequestError(
                "the host's TLS certificate is expired, for another name, or not trusted"
            ) from None
        except RequestError:
            raise
        except (aiohttp.ClientError, OSError, ValueError):
            raise RequestError(_UNREACHABLE) from None

    def _new_session(self) -> aiohttp.ClientSession:
        """Each fetch has its own, so that no cookie or connection passes between requests."""
        connector = aiohttp.TCPConnector(resolver=self._resolver, socket_factory=self._new_socket)
        return aiohttp.ClientSession(
            connector=connector,
            headers=_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            trust_env=False,  # a proxy would dial addresses that we never see
        )

    def _new_socket(self, address_info: Any) -> socket.socket:
        """Checks the very address that will be dialled, whatever a name resolved to earlier."""
        family, kind, protocol, _, (host, *_) = address_info
        address = parse_address(host)
        if not (self._allowed_hosts or (address is not None and is_public(address))):
            raise PermissionError("not a public address")
        return socket.socket(family, kind, protocol)

    async def _follow_redirects(
        self, session: aiohttp.ClientSession, location: str, charge: Callable[[int], None]
    ) -> bytes:
        url = URL()
        for _ in range(1 + _MAX_REDIRECTS):
            url = self._check_url(url, location)
            async with session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return await self._read(response, charge)
                if response.status not in _REDIRECT_STATUSES or "Location" not in response.headers:
                    raise RequestError(f"the URL's host answered with status {response.status}")
                location = response.headers["Location"]
        raise RequestError(f"the URL redirects more than {_MAX_REDIRECTS} times")

    def _check_url(self, base: URL, location: str) -> URL:
        """Returns where `location` leads, if that is allowed. No error shows a redirect's URL."""
        subject = "a redirect" if base else "the URL"
        if len(location) > _MAX_URL_CHARS:
            raise RequestError(f"{subject} has more than {_MAX_URL_CHARS} characters")
        try:
            url = base.join(_parse_url(location))
            host = url.raw_host
        except ValueError:
            raise RequestError(f"{subject} is not valid") from None
        if url.scheme not in ("http", "https") or not host:
            raise RequestError(f"{subject} must lead to an http or https host")

        if self._allowed_hosts:
            if _normalize_host(host) not in self._allowed_hosts:
                raise RequestError(f"{subject} leads to a host outside allowed_media_domains")
        elif (address := parse_address(host)) is not None and not is_public(address):
            raise RequestError(_UNREACHABLE)
        return url

    async def _read(self, response: aiohttp.ClientResponse, charge: Callable[[int], None]) -> bytes:
        check_num_bytes(response.content_length or 0, self._max_bytes)
        # Object stores send a file as it was uploaded, whatever was asked for.
        is_gzip = response.headers.get("Content-Encoding", "").lower() == "gzip"
        decompressor = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
        body = bytearray()
        num_received = 0
        async for chunk in response.content.iter_any():
            num_received += len(chunk)
            if is_gzip:
                try:
                    chunk = decompressor.decompress(chunk, self._max_bytes + 1 - len(body))
                except zlib.error:
                    raise RequestError("the download is not valid gzip") from None
            check_num_bytes(max(num_received, len(body) + len(chunk)), self._max_bytes)
            charge(len(chunk))
            body += chunk
        return bytes(body)


class _Resolver(AbstractResolver):
    """Looks names up in threads of its own. A look-up cannot be cancelled, and may take long."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_NUM_RESOLVER_THREADS, "manyrail-resolver")

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        answers = await asyncio.get_running_loop().run_in_executor(
            self._threads, socket.getaddrinfo, host, port, family, socket.SOCK_STREAM
        )
        return [
            ResolveResult(
                hostname=host,
                host=str(address[0]),
                port=port,
                family=answer_family,
                proto=protocol,
                flags=socket.AI_NUMERICHOST,
            )
            for answer_family, _, protocol, _, address in answers
        ]

    async def close(self) -> None:
        """Nothing to do: the threads serve every session."""


def _parse_url(text: str) -> URL:
    """Keeps a well-formed path and query: a signed URL breaks if its escapes are rewritten."""
    url = URL(text)
    if not (text.isascii() and text.isprintable()) or " " in text:
        return url
    given = URL(text, encoded=True)
    return URL.build(
        scheme=url.scheme,
        authority=url.raw_authority,
        path=given.raw_path,
        query_string=given.raw_query_string,
        encoded=True,
    )


def _normalize_host(host: str) -> str:
    name = host.lower().strip("[]").removesuffix(".")
    return name if name.isascii() else str(URL.build(host=name).raw_host)
