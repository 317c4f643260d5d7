"""A Hugging Face hub on loopback, which the real client talks to."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

HANG_UP, CUT_SHORT = "hang up", "cut short"

_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?")


class MockHub(ThreadingHTTPServer):
    """`faults` maps a file's name, or "*", to a status and error code, HANG_UP or CUT_SHORT."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.faults = {}
        self.requests = []
        self.authorizations = set()
        self.has_listing = False
        self.has_error_codes = True

    def publish(self, repo_id, files, branch="main"):
        """Takes a folder, or the content of each file. Returns the commit."""
        if not isinstance(files, dict):
            found = [path for path in files.rglob("*") if path.is_file()]
            files = {str(path.relative_to(files)): path.read_bytes() for path in found}
        commit = f"c{len(self.commits):039}"
        self.commits[repo_id, branch] = self.commits[repo_id, commit] = commit, files
        return commit

    def downloads(self):
        return [name for method, _, name in self.requests if method == "GET"]

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        file, api = _FILE.fullmatch(path), _API.fullmatch(path)
        self.fault = self.server.faults.get(file and file[3]) or self.server.faults.get("*")
        if file:
            self.server.authorizations.add(self.headers["Authorization"])
            self.server.requests.append((self.command, file[2], file[3]))
        if isinstance(self.fault, tuple):
            self.refuse(*self.fault)
        elif self.fault == HANG_UP:
            return
        elif file:
            self.send_file(*file.groups())
        elif api and self.server.has_listing:
            self.send_listing(*api.groups())
        else:
            self.refuse(404)

    do_HEAD = do_GET  # noqa: N815 - the base class's names

    def send_file(self, repo_id, revision, name):
        hub = self.server
        if not any(known == repo_id for known, _ in hub.commits):
            return self.refuse(404, "RepoNotFound")
        commit, files = hub.commits.get((repo_id, revision), (None, None))
        if commit is None:
            return self.refuse(404, "RevisionNotFound")
        if name not in files:
            return self.refuse(404, "EntryNotFound", {"X-Repo-Commit": commit})
        etag = hashlib.sha1(files[name]).hexdigest()
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, files[name])

    def send_listing(self, repo_id, route, revision):
        commit, files = self.server.commits[repo_id, revision or "main"]
        content = {"id": repo_id, "sha": commit, "siblings": [{"rfilename": x} for x in files]}
        if route == "tree":
            content = [{"type": "file", "path": x, "size": len(files[x]), "oid": x} for x in files]
        self.reply(200, {}, json.dumps(content).encode())

    def refuse(self, status, code=None, headers=None):
        says_why = code and self.server.has_error_codes
        self.reply(status, {"X-Error-Code": code} | (headers or {}) if says_why else {})

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET" and self.fault != CUT_SHORT:
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(cache):
    """The hub's client, here and in child processes, uses it and this cache."""
    hub = MockHub()
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    constants = huggingface_hub.constants
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    impatient = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.setenv("HF_HUB_CACHE", str(cache))
        patch.setenv("HF_HUB_OFFLINE", "0")
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr("huggingface_hub.utils._http.time", impatient)  # between retries
        patch.setattr("huggingface_hub.file_download.time", impatient)
        try:
            yield hub
        finally:
            hub.stop()
