"""A stand-in for the Hugging Face hub on loopback, under the real client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

_API = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)(/(?P<kind>revision|tree)/(?P<revision>[^/]+))?")
_FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/(?P<kind>resolve)/(?P<revision>[^/]+)/(?P<file>.+)")


class Hub:
    def __init__(self):
        self.commits, self.refs = {}, {}  # by (repository, hash), and by (repository, branch or tag)
        self.served = []  # (repository, hash, file)
        self.after_lookup = lambda name: None  # called once a branch or tag has been resolved
        self.refuse = lambda kind, file, token: None  # or (status, error code, message)

    def push(self, name, folder, *refs):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = _digest(repr(sorted(files.items())).encode())
        self.commits[name, commit] = files
        self.refs |= {(name, ref): commit for ref in refs}
        return commit

    def move_after_lookup(self, name, commit):
        """`main` moves as soon as anyone has looked it up."""

        def move(looked_up):
            if looked_up == name:
                self.refs[name, "main"] = commit

        self.after_lookup = move

    def commits_served(self, name):
        return {commit for repository, commit, _ in self.served if repository == name}

    def answer(self, path, token):
        """(status, headers, body)"""
        if not (match := _API.fullmatch(path) or _FILE.fullmatch(path)):
            return _error(404, "", "No such route")
        name, kind, revision = match["name"], match["kind"], unquote(match["revision"] or "main")
        file = unquote(match.groupdict().get("file", ""))
        if refusal := self.refuse(kind, file, token):
            return _error(*refusal)
        if not any(name == known for known, _ in self.commits):
            return _error(401, "RepoNotFound", "Invalid username or password.")
        commit = self.refs.get((name, revision), revision)
        if (files := self.commits.get((name, commit))) is None:
            return _error(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        if commit != revision:
            self.after_lookup(name)
        if kind == "tree":
            listing = [{"type": "file", "path": at, "size": len(x), "oid": _digest(x)} for at, x in files.items()]
            return 200, {}, json.dumps(listing).encode()
        if kind != "resolve":
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": at} for at in files]}
            return 200, {}, json.dumps(info).encode()
        if file not in files:
            return _error(404, "EntryNotFound", "Entry not found")
        self.served.append((name, commit, file))
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{_digest(files[file])}"'}, files[file]


@contextmanager
def serving(folder, monkeypatch):
    """This process and its children talk to the stand-in alone, with an empty cache and no token."""
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(urlsplit(self.path).path, self.headers["Authorization"])
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for name in ("HF_HUB_CACHE", "HF_TOKEN_PATH"):
            monkeypatch.setenv(name, str(folder / name))
            monkeypatch.setattr(constants, name, str(folder / name))
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        try:
            yield hub
        finally:
            server.shutdown()


def _digest(content):
    return hashlib.sha1(content).hexdigest()


def _error(status, code, message):
    return status, {"X-Error-Code": code, "X-Error-Message": message}, json.dumps({"error": message}).encode()
