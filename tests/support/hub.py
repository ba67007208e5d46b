"""A model hub on the loopback interface, for the real hub client to talk to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

REPOSITORY = "maker/model-GGUF"
COMMIT = "0" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = files  # names to bytes
        self.downloaded = set()  # whole, as opposed to a range

    def entry(self, name):
        if name not in self.files:
            return {"type": "directory", "path": name, "oid": COMMIT, "size": 0}
        content = self.files[name]
        return {"type": "file", "path": name, "oid": hashlib.sha1(content).hexdigest(), "size": len(content)}


@contextmanager
def serving(files, cache, monkeypatch):
    with Hub(files) as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        huggingface_hub.close_session()
        huggingface_hub.HfFileSystem.clear_instance_cache()
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            huggingface_hub.close_session()
            huggingface_hub.HfFileSystem.clear_instance_cache()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, files = urlsplit(self.path), self.server.files
        path = unquote(url.path)
        if tree := re.fullmatch(f"/api/models/{REPOSITORY}/tree/\\w+/?(.*)", path):
            names = {*files, *(name.rpartition("/")[0] for name in files)} - {""}
            is_recursive = "recursive=true" in url.query.lower()
            self._json(
                [self.server.entry(name) for name in names if is_recursive or name.rpartition("/")[0] == tree[1]]
            )
        elif re.fullmatch(f"/api/models/{REPOSITORY}(/revision/\\w+)?", path):
            self._json({"id": REPOSITORY, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]})
        elif (file := re.fullmatch(f"/{REPOSITORY}/resolve/\\w+/(.*)", path)) and file[1] in files:
            self._file(file[1])
        else:
            self._send(404, b"", {"X-Error-Code": "EntryNotFound" if REPOSITORY in path else "RepoNotFound"})

    do_HEAD = do_GET

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self._json([self.server.entry(name) for name in form["paths"] if name in self.server.files])

    def _file(self, name):
        content, headers = self.server.files[name], {"ETag": f'"{self.server.entry(name)["oid"]}"'}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(206, content[int(part[1]) : int(part[2]) + 1], headers)
        if self.command == "GET":
            self.server.downloaded.add(name)
        self._send(200, content, headers)

    def _json(self, value):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _send(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content), "X-Repo-Commit": COMMIT}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass
