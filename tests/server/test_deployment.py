"""TLS, Unix sockets, root paths, CORS, JSON logs and traces."""

import asyncio
import json
import runpy
import socket
import ssl
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from manyrail.ipc.child_process import make_private_folder
from manyrail.sdk.errors import SettingsError
from manyrail.server.app import create_app
from manyrail.server.launch import check_settings, track_requests
from manyrail.server.listener import Listener
from manyrail.server.request_record import RequestRecord, RequestTracker
from manyrail.server.settings import read_settings
from manyrail.server.tls import load_tls_context
from tests.deploy.queries import DEPLOY
from tests.support.server import running_server, wait_for
from tests.support.serving import frontend_for

KEY = {"Authorization": "Bearer secret"}
PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
PARENT_ID = "00f067aa0ba902b7"


def settings_of(**given):
    return read_settings({"model": "m"} | given)[0]


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """A folder with the self-signed `NAME.crt`, `NAME.key` and `NAME.locked` of two names."""
    folder = tmp_path_factory.mktemp("tls")
    pem = serialization.Encoding.PEM
    encryptions = {
        "key": serialization.NoEncryption(),
        "locked": serialization.BestAvailableEncryption(b"password"),
    }
    for name in ("localhost", "client"):
        key = ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name.from_rfc4514_string(f"CN={name}")
        now = datetime.now(UTC)
        day = timedelta(days=1)
        builder = x509.CertificateBuilder(
            subject, subject, key.public_key(), 1, now - day, now + day
        ).add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        (folder / f"{name}.crt").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
        for suffix, encryption in encryptions.items():
            encoded = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption)
            (folder / f"{name}.{suffix}").write_bytes(encoded)
    return folder


@contextmanager
def socket_path():
    folder = make_private_folder()  # pytest's own are too long for a socket's path
    yield folder / "http.sock"
    (folder / "http.sock").unlink(missing_ok=True)
    folder.rmdir()


@contextmanager
def collector(protocol):
    """Yields the endpoint of an OTLP collector on loopback, and the spans that it has decoded."""
    import grpc
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

    spans = []

    def export(request, _context=None):
        for resource in request.resource_spans:
            spans.extend(span for scope in resource.scope_spans for span in scope.spans)
        return messages.ExportTraceServiceResponse()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["Content-Length"]))
            export(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    if protocol == "grpc":
        server = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(SimpleNamespace(Export=export), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"grpc://127.0.0.1:{port}", spans
        server.stop(None).wait()
    else:
        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            yield f"http://127.0.0.1:{server.server_port}", spans
            server.shutdown()


def attributes_of(span):
    return {kv.key: getattr(kv.value, kv.value.WhichOneof("value")) for kv in span.attributes}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ssl_certfile": None}, "ssl_keyfile needs ssl_certfile"),
        ({"ssl_certfile": "missing"}, "ssl_certfile 'missing' cannot be read"),
        ({"ssl_certfile": "client.key"}, "ssl_certfile 'client.key' holds no PEM certificate"),
        ({"ssl_keyfile": None}, "ssl_certfile 'localhost.crt' holds no usable PEM private key"),
        ({"ssl_keyfile": "missing"}, "ssl_keyfile 'missing' cannot be read"),
        ({"ssl_keyfile": "client.key"}, "ssl_keyfile 'client.key' .*KEY_VALUES_MISMATCH"),
        ({"ssl_keyfile": "localhost.locked"}, "ssl_keyfile .* an encrypted key"),
        ({"ssl_cert_reqs": 2}, "ssl_cert_reqs needs ssl_ca_certs"),
        ({"ssl_ca_certs": "client.key"}, "ssl_ca_certs 'client.key' holds no PEM certificate"),
        ({"ssl_ciphers": "ROT13"}, "ssl_ciphers 'ROT13' names no cipher"),
        ({"root_path": "https://example.com/llm"}, "root_path must be a path"),
    ],
)
def test_a_bad_setting_is_named(pems, monkeypatch, changes, message):
    monkeypatch.chdir(pems)
    good = {"ssl_certfile": "localhost.crt", "ssl_keyfile": "localhost.key"}
    with pytest.raises(SettingsError, match=message):
        check_settings(settings_of(**good | changes))


@pytest.mark.parametrize("has_tls", [False, True])
@pytest.mark.parametrize("status", [200, 503])
def test_the_images_health_check(pems, has_tls, status):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status if self.path == "/health" else 404)
            self.end_headers()

    is_healthy = runpy.run_path(str(DEPLOY / "healthcheck.py"))["is_healthy"]
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if has_tls:
            files = {"ssl_certfile": pems / "localhost.crt", "ssl_keyfile": pems / "localhost.key"}
            context = load_tls_context(settings_of(**files))
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        assert is_healthy(server.server_port) == (status == 200)
        server.shutdown()


def test_a_socket_is_replaced_only_if_stale():
    with socket_path() as path:
        settings = settings_of(uds=path)
        path.write_text("data")
        with pytest.raises(SettingsError, match="not a socket"):
            Listener(settings)
        path.unlink()

        first = Listener(settings)
        for advance in (first.listen, first.socket.close):  # while it loads, and while it serves
            with pytest.raises(SettingsError, match="in use"):
                Listener(settings)
            advance()
        with closing(Listener(settings)):
            first.close()
            assert path.is_socket()
        assert not path.exists()


@pytest.mark.parametrize("root", ["/llm", "/v1"])
def test_a_proxy_may_strip_the_root_path_or_not(tiny, root):
    frontend = frontend_for(tiny, root_path=root, api_key="secret")
    frontend.client.pooling_processor = None
    metrics = SimpleNamespace(num_errors_by_status=Counter())
    app = create_app(frontend.client, frontend.settings, metrics, RequestTracker(), None)

    async def statuses(path):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            url = f"http://localhost{path}"
            return [(await http.get(url, headers=headers)).status_code for headers in (KEY, {})]

    for prefix in ("", root):
        assert asyncio.run(statuses(f"{prefix}/v1/models")) == [200, 401]
        assert asyncio.run(statuses(f"{prefix}/v1/completions")) == [405, 401]
        assert asyncio.run(statuses(f"{prefix}/load")) == [200, 200]


def test_tracing_without_its_extra_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "manyrail.server.tracing", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    check_settings(settings_of())
    with pytest.raises(SettingsError, match=r"manyrail\[otel\]"):
        check_settings(settings_of(otlp_traces_endpoint="http://127.0.0.1:4317"))


@pytest.mark.slow
def test_spans_go_by_grpc_and_are_flushed_at_shutdown(monkeypatch):
    monkeypatch.delenv(PROTOCOL, raising=False)
    with (
        collector("grpc") as (endpoint, spans),
        track_requests(settings_of(otlp_traces_endpoint=endpoint)) as tracker,
    ):
        for runs_model in (False, True):
            with tracker.track(RequestRecord("r", runs_model=runs_model, error_status=503)):
                pass
    (span,) = spans
    assert attributes_of(span)["gen_ai.request.id"] == "r"
    assert span.status.code == span.status.STATUS_CODE_ERROR


@pytest.mark.slow
def test_shutdown_does_not_wait_for_a_collector_that_hangs(monkeypatch):
    monkeypatch.setenv(PROTOCOL, "http/protobuf")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with (
            track_requests(settings_of(otlp_traces_endpoint=endpoint)) as tracker,
            tracker.track(RequestRecord(runs_model=True)),
        ):
            pass
        with silent.accept()[0] as connection:
            connection.setblocking(False)
            with pytest.raises(BlockingIOError):  # the export has not given up and closed it
                while connection.recv(1 << 16):
                    pass
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n")


@pytest.fixture(scope="module")
def deployed(tiny, pems):
    with socket_path() as path, collector("http/protobuf") as (endpoint, spans):
        settings = {
            "uds": path,
            "root-path": "llm/",
            "ssl-certfile": pems / "localhost.crt",
            "ssl-keyfile": pems / "localhost.key",
            "ssl-ca-certs": pems / "client.crt",
            "ssl-cert-reqs": 2,
            "api-key": "secret",
            "allowed-origins": "https://app.example",
            "allowed-headers": '["Authorization"]',
            "log-format": "json",
            "client-timeout": 2,
            "otlp-traces-endpoint": endpoint,
        }
        flags = [f"--{name}={value}" for name, value in settings.items()]
        env = {PROTOCOL: "http/protobuf", "OTEL_BSP_SCHEDULE_DELAY": "20"}
        with running_server(tiny, *flags, "--allow-credentials", env=env) as server:
            yield SimpleNamespace(server=server, path=path, spans=spans)


@pytest.mark.slow
class TestEverythingAtOnce:
    @pytest.fixture
    def tls(self, pems):
        context = ssl.create_default_context(cafile=pems / "localhost.crt")
        context.load_cert_chain(pems / "client.crt", pems / "client.key")
        return context

    @pytest.fixture
    def http(self, deployed, tls):
        transport = httpx.HTTPTransport(tls, uds=str(deployed.path))
        with httpx.Client(base_url="https://localhost", transport=transport, timeout=60) as opened:
            yield opened

    def test_the_start_up_line_says_how_to_connect(self, deployed):
        assert deployed.server.url == f"unix:{deployed.path}"
        assert f"curl --unix-socket {deployed.path} " in deployed.server.log
        assert " https://localhost/llm/v1/chat/completions " in deployed.server.log

    @pytest.mark.parametrize("prefix", ["", "/llm"])
    def test_the_root_path_is_optional_and_opens_nothing(self, http, prefix):
        assert http.get(f"{prefix}/v1/models", headers=KEY).status_code == 200
        assert http.get(f"{prefix}/v1/models").status_code == 401
        assert http.post(f"{prefix}/ping").status_code == 200
        assert http.get(f"{prefix}/load", headers={"Host": "any.name"}).json() == {"server_load": 0}
        for path in ("/llm/llm/health", "/llmhealth", "/llm"):
            assert http.get(path).status_code == 401
            assert http.get(path, headers=KEY).status_code == 404

    def test_a_client_needs_its_certificate(self, deployed, pems):
        anonymous = ssl.create_default_context(cafile=pems / "localhost.crt")
        transport = httpx.HTTPTransport(anonymous, uds=str(deployed.path))
        with httpx.Client(transport=transport) as http, pytest.raises(httpx.TransportError):
            http.get("https://localhost/health")

    def test_a_handshake_that_stalls_is_dropped(self, deployed):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(40)  # less than asyncio's own limit
            connection.connect(str(deployed.path))
            assert connection.recv(1) == b""

    def test_a_client_that_stops_reading_is_dropped(self, deployed, tls):
        body = json.dumps({"prompt": "a b " * 100_000, "return_token_strs": True})
        head = "POST /tokenize HTTP/1.1\r\nAuthorization: Bearer secret\r\nX-Request-Id: deaf\r\n"
        with tls.wrap_socket(socket.socket(socket.AF_UNIX), server_hostname="localhost") as deaf:
            deaf.connect(str(deployed.path))
            deaf.sendall(f"{head}Host: a\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            line = self.line_of(deployed, "deaf")
        assert (line["status"], line["finish_reason"]) == (200, "abort")

    def test_cors_and_origins(self, http):
        def preflight(method, header="authorization"):
            headers = {
                "Origin": "https://app.example",
                "Access-Control-Request-Method": method,
                "Access-Control-Request-Headers": header,
            }
            return http.options("/llm/v1/responses/a", headers=headers)

        assert preflight("DELETE").status_code == 200
        assert preflight("DELETE").headers["access-control-allow-credentials"] == "true"
        assert preflight("PUT").status_code == preflight("POST", "x-other").status_code == 400
        assert http.post("/ping", headers={"Origin": "https://localhost"}).status_code == 200
        assert http.post("/ping", headers={"Origin": "http://localhost"}).status_code == 403

    def test_the_span_and_the_line_agree_with_the_reply(self, deployed, http):
        body = {"prompt": "private", "max_tokens": 4, "ignore_eos": True, "top_p": 0.5}
        headers = KEY | {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "X-Request-Id": "traced"}
        usage = http.post("/llm/v1/completions", json=body, headers=headers).json()["usage"]
        line = self.line_of(deployed, "traced")
        assert (line["route"], line["generated_tokens"]) == ("/v1/completions", 4)

        (span,) = wait_for(lambda: deployed.spans, "the span", 20)
        assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE_ID, PARENT_ID)
        attributes = attributes_of(span)
        assert attributes["gen_ai.request.id"] == "traced"
        assert attributes["gen_ai.request.top_p"] == 0.5
        assert attributes["gen_ai.usage.prompt_tokens"] == usage["prompt_tokens"]
        assert attributes["gen_ai.usage.completion_tokens"] == 4
        assert round(1000 * attributes["gen_ai.latency.time_to_first_token"], 1) == line["ttft_ms"]
        assert "private" not in str(span) + deployed.server.log

    def test_the_log_is_json_to_the_end_and_the_socket_is_removed(self, deployed):
        engine = deployed.server.engine
        engine.kill()
        assert deployed.server.process.wait(60) == 1
        lines = [json.loads(line) for line in deployed.server.log.splitlines()]
        assert {line["pid"] for line in lines} == {deployed.server.process.pid, engine.pid}
        assert "was killed" in lines[-1]["message"]
        assert not deployed.path.exists()

    @staticmethod
    def line_of(deployed, request_id):
        def find():
            lines = map(json.loads, deployed.server.log.split("\n")[:-1])
            return next((line for line in lines if line.get("request_id") == request_id), None)

        return wait_for(find, "the request's line", 30)
