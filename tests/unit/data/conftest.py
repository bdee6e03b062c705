"""A server on this machine stands in for the Hub, and the real clients talk to it."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import pytest
from huggingface_hub import constants


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api").removeprefix("/datasets/")
        owner, name, verb, _, file = [*path.split("/", 4), "", "", ""][:5]
        files = self.server.repositories.get(f"{owner}/{name}")
        commit, status, error = hashlib.sha1(repr(files).encode()).hexdigest(), 200, ""
        if files is None:
            status, error, body = 404, "RepoNotFound", b""
        elif verb == "resolve":
            status, error, body = (200, "", files[file]) if file in files else (404, "EntryNotFound", b"")
        else:
            body = json.dumps(
                self.described(files, verb, file) if verb in ("tree", "paths-info") else {"id": name, "sha": commit}
            ).encode()
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit}
        for header in (headers | {"X-Error-Code": error}).items():
            self.send_header(*header)
        self.end_headers()
        return body

    def described(self, files, verb, folder):
        entries = [{"type": "file", "path": path, "size": len(body), "oid": "0"} for path, body in files.items()]
        entries += [{"type": "directory", "path": p, "oid": "0"} for p in {f.rpartition("/")[0] for f in files} - {""}]
        if verb == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return [entry for entry in entries if entry["path"] in asked]
        if "recursive=true" in self.path.lower():
            return [entry for entry in entries if entry["path"].startswith(folder and f"{folder}/")]
        return [entry for entry in entries if entry["path"].rpartition("/")[0] == folder]

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Each repository's files, by its name, for a test to fill."""
    look_up = socket.getaddrinfo

    def only_this_machine(host, *arguments, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories, address = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for holder, name, value in [
            (socket, "getaddrinfo", only_this_machine),
            (constants, "ENDPOINT", address),
            (constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"),
            (constants, "HF_HUB_OFFLINE", False),
            (constants, "HF_HUB_DISABLE_TELEMETRY", True),
            (constants, "HF_HUB_CACHE", str(tmp_path / "hub")),
            (datasets.config, "HF_ENDPOINT", address),
            (datasets.config, "HF_HUB_OFFLINE", False),
            (datasets.config, "USE_PARQUET_EXPORT", False),
            (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
            (datasets.config, "HF_DATASETS_CACHE", tmp_path / "prepared"),
        ]:
            monkeypatch.setattr(holder, name, value)
        yield server.repositories
        server.shutdown()
