"""The fetcher and its guard. Names resolve by a table, and every connection goes to one server."""

import asyncio
import gzip
import socket
import ssl
import subprocess
from types import SimpleNamespace

import aiohttp
import pytest

from manyrail import RequestError, SettingsError
from manyrail.config.engine import EngineSettings
from manyrail.media import fetching
from manyrail.media.addresses import is_public, parse_address
from tests.images.media import Stall, image_host, reply

PUBLIC = "93.184.215.14"  # never dialled: see `network`
MAX_BYTES = 1000
UNREACHABLE = r"^the URL cannot be fetched: its host is not public, or does not answer$"
PRIVATE_IPV4 = [
    *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "100.64.0.1"),
    *("169.254.1.1", "192.0.0.100", "198.18.0.1", "224.0.1.1", "240.0.0.1", "255.255.255.255"),
]
PRIVATE_IPV6 = [
    *("::1", "::", "fe80::1", "fd00::1", "fec0::1", "ff0e::1", "::ffff:127.0.0.1", "::10.0.0.1"),
    *("64:ff9b::10.0.0.1", "64:ff9b:1::1", "2002:7f00:1::", "2001::1", "::ffff:0:10.0.0.1"),
]
SPELLINGS = ["2130706433", "0x7f000001", "0177.0.0.1", "127.1", "0", "127.0.0.1.", "①②⑦.0.0.1"]


@pytest.fixture(autouse=True)
def network(monkeypatch):
    """Stubs the resolver and `connect`, so that even a broken guard could reach only `host`."""
    names = {"public.test": [PUBLIC], "private.test": ["10.0.0.1"]}
    dialled = []
    real_connect = socket.socket.connect

    def getaddrinfo(name, port, *_, **__):
        if name not in names:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        family = lambda address: socket.AF_INET6 if ":" in address else socket.AF_INET  # noqa: E731
        return [(family(each), socket.SOCK_STREAM, 6, "", (each, port)) for each in names[name]]

    def connect(connection, address):
        dialled.append(address[0])
        if connection.family != socket.AF_INET:
            raise ConnectionRefusedError
        real_connect(connection, host.server_address)

    with image_host() as host:
        host.routes["/a.png"] = reply(b"image")
        monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
        monkeypatch.setattr(socket.socket, "connect", connect)
        yield SimpleNamespace(
            names=names, dialled=dialled, host=host, routes=host.routes, seen=host.requests
        )


def fetch(url, allowed=(), timeout=60, charge=lambda _: None):
    return asyncio.run(fetching.Fetcher(allowed, MAX_BYTES, timeout).fetch(url, charge))


def redirect(location, **headers):
    return reply(status=302, Location=location, **headers)


def test_a_public_host_is_fetched_without_proxy_or_cookies(network, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://private.test:3128")
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)
    network.routes["/old"] = redirect("a.png", Set_Cookie="a=b")
    charged = []
    assert fetch("HTTP://Public.test/old#part", charge=charged.append) == b"image"
    assert sum(charged) == len(b"image")
    assert set(network.dialled) == {PUBLIC}
    assert network.seen[0].headers["Host"] == "public.test"
    assert [request.headers["Cookie"] for request in network.seen] == [None, None]
    assert fetch(f"http://{PUBLIC}/a.png") == b"image"


@pytest.mark.parametrize(
    ("given", "sent"), [("/a%7E?key=b%2Fc%3D", "/a%7E?key=b%2Fc%3D"), ("/é x", "/%C3%A9%20x")]
)
def test_a_url_is_escaped_only_if_it_needs_to_be(network, given, sent):
    network.routes[sent] = reply(b"image")
    assert fetch(f"http://public.test{given}") == b"image"


def test_which_addresses_are_public():
    for host in (PUBLIC, "2606:2800::1", f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}", "2002:5db8::"):
        assert is_public(parse_address(host)), host
    for host in (*PRIVATE_IPV4, *PRIVATE_IPV6):
        assert not is_public(parse_address(host)), host


@pytest.mark.parametrize("checks_urls", [True, False], ids=["both checks", "connection's alone"])
def test_no_private_address_is_dialled(network, monkeypatch, checks_urls):
    if not checks_urls:
        monkeypatch.setattr(fetching.Fetcher, "_check_url", lambda _, __, url: fetching.URL(url))
    literals = [*PRIVATE_IPV4, *SPELLINGS, *(f"[{each}]" for each in PRIVATE_IPV6)]
    for literal in literals:
        with pytest.raises(RequestError, match=UNREACHABLE):
            fetch(f"http://public.test@{literal}/a.png")
    for address in (*PRIVATE_IPV4, *PRIVATE_IPV6):
        network.names["private.test"] = [address]
        with pytest.raises(RequestError, match=UNREACHABLE):
            fetch("http://private.test/a.png")
    assert network.dialled == []


def test_an_unknown_name_looks_like_a_private_one():
    with pytest.raises(RequestError, match=UNREACHABLE):
        fetch("http://unknown.test/a.png")


def test_only_the_public_one_of_a_names_addresses_is_dialled(network):
    network.names["public.test"] = ["10.0.0.1", "::1", PUBLIC]
    assert fetch("http://public.test/a.png") == b"image"
    assert network.dialled == [PUBLIC]


def test_a_name_that_turns_private_is_not_dialled_again(network):
    def rebind(handler):
        network.names["public.test"] = ["10.0.0.1"]
        redirect("http://public.test:81/a.png")(handler)

    network.routes["/old"] = rebind
    with pytest.raises(RequestError, match=UNREACHABLE):
        fetch("http://public.test/old")
    assert network.dialled == [PUBLIC]


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("http://private.test/a.png", UNREACHABLE),
        ("//10.0.0.1/a.png", UNREACHABLE),
        ("file:///a.png", "a redirect must lead to an http or https host"),
        ("http://[", "a redirect is not valid"),
        ("/old", "more than 5 times"),
        ("/missing", "status 404"),
    ],
)
def test_redirects_are_checked(network, location, cause):
    network.routes["/old"] = redirect(location)
    with pytest.raises(RequestError, match=cause):
        fetch("http://public.test/old")
    assert set(network.dialled) == {PUBLIC}


@pytest.mark.parametrize(
    "rest",
    ["", "[", "x:99999", "x:x", "a..b", "a" * 70, "a\0b", "\ud800", "한:é@x", "a%3Ab:c@x"],
    ids=ascii,
)
def test_a_malformed_url_is_a_request_error(network, rest):
    with pytest.raises(RequestError, match="the URL"):
        fetch(f"http://{rest}/a.png")
    assert network.dialled == []


def test_listed_hosts_are_the_only_ones_and_may_be_private(network):
    allowed = ["Private.test"]
    assert fetch("http://private.test:8080/a.png", allowed) == b"image"
    network.routes["/old"] = redirect("http://public.test/a.png")
    hosts = ("public.test", "x.private.test", "private.test@public.test", "10.0.0.1")
    for url in ("http://private.test/old", *(f"http://{host}/a.png" for host in hosts)):
        with pytest.raises(RequestError, match="outside allowed_media_domains"):
            fetch(url, allowed)
    assert set(network.dialled) == {"10.0.0.1"}


@pytest.mark.parametrize("host", ["https://a.test", "a.test:80", "*.a.test", "a.test,b.test", ""])
def test_a_listed_host_must_be_a_bare_one(host):
    with pytest.raises(SettingsError, match="allowed_media_domains"):
        EngineSettings(model="m", allowed_media_domains=("::1", host))


@pytest.mark.parametrize(
    ("route", "cause"),
    [
        (reply(Content_Length=MAX_BYTES + 1), "max_image_bytes"),
        (reply(bytes(MAX_BYTES + 1)), "max_image_bytes"),
        (reply(gzip.compress(bytes(100_000)), Content_Encoding="gzip"), "max_image_bytes"),
        (reply(gzip.compress(b"") + bytes(MAX_BYTES), Content_Encoding="gzip"), "max_image_bytes"),
        (reply(b"image", Content_Encoding="gzip"), "not valid gzip"),
        (reply(b"ima", Content_Length=5), "cut short"),
        (lambda handler: handler.wfile.write(b"SSH-2.0-secret\r\n"), UNREACHABLE),
    ],
)
def test_bad_replies(network, route, cause):
    network.routes["/a.png"] = route
    with pytest.raises(RequestError, match=cause):
        fetch("http://public.test/a.png")


def test_a_gzipped_file_at_the_limit(network):
    network.routes["/a.png"] = reply(gzip.compress(bytes(MAX_BYTES)), Content_Encoding="gzip")
    assert fetch("http://public.test/a.png") == bytes(MAX_BYTES)


def test_a_stalled_host_times_out(network):
    network.routes["/a.png"] = Stall()
    with pytest.raises(RequestError, match="media_fetch_timeout"):
        fetch("http://public.test/a.png", timeout=0.05)


def test_https_needs_a_trusted_certificate_for_the_name(network, tmp_path, monkeypatch):
    pem = tmp_path / "host.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    name = ["-addext", "subjectAltName=DNS:public.test"]
    key = tmp_path / "host.key"
    subprocess.run([*command.split(), *name, "-keyout", key, "-out", pem], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem, key)
    network.host.socket = context.wrap_socket(network.host.socket, server_side=True)
    network.names["other.test"] = [PUBLIC]

    with pytest.raises(RequestError, match="TLS certificate"):
        fetch("https://public.test/a.png")
    trusting = ssl.create_default_context(cafile=pem)
    monkeypatch.setattr(aiohttp.connector, "_SSL_CONTEXT_VERIFIED", trusting)
    assert fetch("https://public.test/a.png") == b"image"
    with pytest.raises(RequestError, match="TLS certificate"):
        fetch("https://other.test/a.png")
