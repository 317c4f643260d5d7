"""Which hosts and origins a server without a key answers."""

import asyncio
import json

import httpx
import pytest
from starlette.responses import Response

from manyrail.sdk.errors import SettingsError
from manyrail.server.settings import read_settings

OWN = "localhost:8000"


def status(host, origin=None, site=None, address="127.0.0.1", content_type=None, **settings):
    """From the check alone, as if the server were bound to `address`."""
    from manyrail.server.context import CONTEXT_KEY, RequestContext
    from manyrail.server.origin_check import OriginCheckMiddleware

    server, _ = read_settings({"model": "m"} | settings)
    checked = OriginCheckMiddleware(Response(), server, address)

    async def app(scope, receive, send):
        await checked(scope | {CONTEXT_KEY: RequestContext()}, receive, send)

    transport = httpx.ASGITransport(app)
    given = {"Host": host, "Origin": origin, "Sec-Fetch-Site": site, "Content-Type": content_type}
    headers = {name: value for name, value in given.items() if value}
    request = httpx.Request("POST", "http://127.0.0.1/", headers=headers)
    return asyncio.run(transport.handle_async_request(request)).status_code


@pytest.mark.parametrize("path", ["/v1/models", "/health", "/metrics"])
def test_a_rebound_name_is_refused(server, path):
    reply = server.get(path, headers={"Host": "evil.test"})
    assert reply.status_code == reply.json()["error"]["code"] == 403
    assert "--allowed-hosts" in reply.text


def test_a_foreign_page_cannot_post_but_curl_can(server):
    def post(headers):
        body = json.dumps({"prompt": "a", "max_tokens": 1})
        return server.post("/v1/completions", content=body, headers=headers)

    refused = post({"Content-Type": "text/plain", "Origin": "https://evil.test"})
    assert refused.status_code == 403
    assert "--allowed-origins" in refused.text
    assert post({"Content-Type": "application/x-www-form-urlencoded"}).status_code == 200
    assert post({"Origin": server.url}).status_code == 200


@pytest.mark.parametrize(
    "host",
    [OWN, "LocalHost", "localhost.", "a.localhost:1", "127.0.0.2:9", "[::1]:8000", "[::1]"],
)
def test_local_hosts(host):
    assert status(host) == 200


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "::ffff:127.0.0.1"])
@pytest.mark.parametrize(
    "host",
    ["localhost.evil.test", "127.0.0.1.evil.test:80", "evillocalhost", "a@localhost", "[::1", ":1"],
)
def test_hosts_that_only_look_local(host, address):
    assert status(host, address=address) == 403


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0"])
@pytest.mark.parametrize(
    "origin", ["null", "http://localhost:3000", "http://localhost", "https://evil.test"]
)
def test_foreign_origins_must_be_allowed(origin, address):
    assert status(OWN, origin, address=address) == 403
    assert status(OWN, origin, address=address, allowed_origins=[origin]) == 200
    assert status(OWN, origin, address=address, allowed_origins=["*"]) == 200


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_a_public_address_serves_proxies_and_clusters_but_no_rebound_page(address):
    assert status("llm.default.svc.cluster.local:8000", address=address) == 200
    assert status("llm.example", "https://llm.example", address=address) == 200
    assert status("10.0.0.1:8000", "https://llm.example", "same-origin", address) == 200
    assert status("10.0.0.1:8000", "https://evil.test", "cross-site", address) == 403
    assert status("evil.test:8000", "http://evil.test:8000", address=address) == 403
    assert status("evil.test:8000", "http://evil.test:8000", "same-origin", address) == 403


@pytest.mark.parametrize("origin", ["http://evil.test:8000", "https://evil.test:8000", "null"])
def test_a_rebound_page_cannot_post_a_form_to_a_public_address(origin):
    assert status("evil.test:8000", origin, None, "0.0.0.0", "text/plain") == 403


def test_a_page_behind_an_https_proxy_may_post_any_type():
    page = ("llm.example", "https://llm.example")
    assert status(*page, None, "0.0.0.0", "application/json") == 200
    assert status(*page, "same-origin", "0.0.0.0", "text/plain;charset=UTF-8") == 200


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0"])
def test_the_operator_allows_hosts(address):
    given = {"address": address, "allowed_hosts": ["LLM.example:8443", "*.corp.example"]}
    assert status("llm.example", "http://llm.example", **given) == 200
    assert status("a.corp.example:80", **given) == 200
    assert status("10.1.2.3:8000", **given) == 200  # a probe
    assert status("evil.test", **given) == 403
    assert status("llm.example", "https://evil.test", **given) == 403
    assert status("evil.test", address=address, allowed_hosts=["*"]) == 200


@pytest.mark.parametrize("host", ["https://llm.example", "a.example,b.example", "a b"])
def test_an_allowed_host_is_a_name(host):
    with pytest.raises(SettingsError, match="allowed_hosts takes names"):
        read_settings({"model": "m", "allowed_hosts": [host]})
