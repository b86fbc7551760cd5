"""As much of the Hugging Face hub's HTTP interface as downloads and uploads need."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """`commits` has each repository's files by commit, the oldest first.

    `intercept` gets the method and the name of each request for a file, and may return a status to answer with.
    """

    TOKEN = "hf_a_token_for_the_tests"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.private = {}, {}
        self.intercept = lambda method, filename: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def commit(self, name, files):
        commits = self.commits.setdefault(name, {})
        commits[number := hashlib.sha1(f"{name} {len(commits)}".encode()).hexdigest()] = files
        return number

    def publish(self, name, folder, **files):
        return self.commit(name, {path.name: path.read_bytes() for path in folder.iterdir()} | files)

    def files(self, name):
        return self.commits[name][self.find(name, "main")]

    def find(self, name, revision):
        return list(self.commits[name])[-1] if revision == "main" else revision


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if path == "/api/whoami-v2":
            is_known = self.headers["Authorization"] == f"Bearer {hub.TOKEN}"
            return self.send({"name": "team"}) if is_known else self.send({"error": "Invalid token"}, 401)
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(resolve|tree|revision)/([^/]+)/?(.*))?"
        name, action, revision, filename = found.groups() if (found := re.fullmatch(pattern, path)) else [None] * 4
        if name not in hub.commits:
            return self.send({}, 404, X_Error_Code="RepoNotFound")
        if (commit := hub.find(name, revision or "main")) not in hub.commits[name]:
            return self.send({}, 404, X_Error_Code="RevisionNotFound")
        files = hub.commits[name][commit]
        if action == "tree":
            return self.send([{"type": "file", "path": own, "size": len(files[own]), "oid": commit} for own in files])
        if action != "resolve":
            return self.send({"id": name, "sha": commit, "private": hub.private.get(name, False)})
        if status := hub.intercept(self.command, filename):
            return self.send({}, status)
        if filename not in files:
            return self.send({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        self.send(files[filename], X_Repo_Commit=commit, ETag=hashlib.sha1(files[filename]).hexdigest())

    do_HEAD = do_GET

    def do_POST(self):
        hub, path = self.server, urlsplit(self.path).path
        lines = [json.loads(line) for line in self.rfile.read(int(self.headers["Content-Length"])).splitlines()]
        if path == "/api/repos/create":
            if (name := f"{lines[0]['organization']}/{lines[0]['name']}") not in hub.commits:
                hub.private[name] = lines[0].get("private") or lines[0].get("visibility") == "private"
                hub.commit(name, {})
            return self.send({"url": f"{hub.url}/{name}"})
        if "/preupload/" in path:
            modes = [{"path": own["path"], "uploadMode": "regular", "shouldIgnore": False} for own in lines[0]["files"]]
            return self.send({"files": modes})
        if "/commit/" not in path:
            return self.send({})
        files = dict(hub.files(name := path.removeprefix("/api/models/").partition("/commit/")[0]))
        for line in lines:
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        commit = hub.commit(name, files)
        self.send({"commitUrl": f"{hub.url}/{name}/commit/{commit}", "commitOid": commit})
