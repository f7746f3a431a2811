"""A stand-in for the Hub on loopback, which the real client talks to."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.downloaded, self.asked = {}, set(), []
        self.status, self.cut_off = 200, None
        self.url = f"http://127.0.0.1:{self.server_port}"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def do_HEAD(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.asked.append(path)
        if hub.status != 200:
            return self.answer(hub.status)
        if "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": "0" * 40}
                for name, data in hub.files.items()
            ]
            return self.answer(200, json.dumps(entries).encode())
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in hub.files]
            revision = path.partition("/revision/")[2].replace("main", "") or "1" * 40
            about = {"id": "a/b", "sha": revision, "siblings": siblings}
            return self.answer(200, json.dumps(about).encode())
        revision, _, name = path.partition("/resolve/")[2].partition("/")
        revision = "1" * 40 if revision == "main" else revision
        if name not in hub.files:
            return self.answer(404, **{"X-Repo-Commit": revision, "X-Error-Code": "EntryNotFound"})
        data = hub.files[name]
        headers = {"X-Repo-Commit": revision, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        self.answer(200, data, **headers)
        if self.command == "GET":
            hub.downloaded.add(name)
        return data[: len(data) // 2] if name == hub.cut_off else data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())
