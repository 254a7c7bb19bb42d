"""A stand-in for the Hugging Face Hub on loopback, which the real client can push to and download from."""

import base64
import hashlib
import json
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import yaml

USER = "alice"
WRITE_TOKEN = "hf_standInWriteToken0123456789"
READ_TOKEN = "hf_standInReadToken0123456789"
LICENCES = ("apache-2.0", "mit", "other")
LFS_SUFFIXES = (".safetensors", ".bin", ".distcp", ".pt")


@dataclass
class Repo:
    private: bool = False
    gated: bool = False  # its listing is open, and its files need a token and `granted`
    granted: bool = False
    card: dict | None = None  # by default, the README's front matter
    refs: dict[str, str] = field(default_factory=dict)
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)

    def commit(self, files: dict[str, bytes], branch: str = "main") -> str:
        digest = repr((len(self.commits), sorted((name, blob_id(data)) for name, data in files.items())))
        self.refs[branch] = sha = hashlib.sha1(digest.encode()).hexdigest()
        self.commits[sha] = files
        return sha

    def files(self, revision: str = "main") -> dict[str, bytes]:
        return self.commits[self.refs.get(revision, revision)]


@dataclass
class Request:
    """One line of the log. `file` is set for downloads, and `sent` counts the bytes of the answer's body."""

    method: str
    path: str
    route: str = ""
    file: str | None = None
    status: int | None = None
    sent: int = 0


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None):
        headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
        if status == 429:
            headers["RateLimit"] = '"api";r=0;t=55'
        self.answer = status, {"error": message}, headers


class Hub(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, home: Path):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.home = home
        self.repos: dict[str, Repo] = {}
        self.tokens = {WRITE_TOKEN: {"role": "write"}, READ_TOKEN: {"role": "read"}}
        self.orgs = {"team": "write", "readers": "read"}
        self.plans: dict[str, dict] = {USER: {"isPro": False}}  # what whoami says of the user and each organisation
        self.storage: list[dict] = []  # the rows of the settings page for repositories
        self.blobs: dict[str, bytes] = {}
        self.log: list[Request] = []
        self.faults: dict[str, list] = {}
        self.waits: list[float] = []  # those that a push would have slept
        self.latency = 0.0
        self.before: Callable[[str], object] = lambda route: None
        self.lock = threading.Lock()

    def add(self, repo: str, content: Path | dict[str, bytes], *, revision: str = "main", **settings) -> Repo:
        """Serve a folder, or bytes by name, as one revision of a repo. `settings` are fields of a new `Repo`."""
        if isinstance(content, Path):
            paths = (path for path in content.rglob("*") if path.is_file())
            content = {path.relative_to(content).as_posix(): path.read_bytes() for path in paths}
        served = self.repos.setdefault(repo, Repo(**settings))
        served.commit(content, revision)
        if "main" not in served.refs:
            served.commit({})  # every repo on the Hub has one, and loaders look there
        return served

    def fail(self, route: str, fault: int | str, times: int = 1000, message: str = "Injected fault") -> None:
        """Answer a route with a status, or hang up before ("drop") or after ("drop answer") doing its work."""
        self.faults[route] = [(fault, message)] * times

    def bytes_served(self, pattern: str = "*") -> int:
        return sum(request.sent for request in self.log if request.file and fnmatch(request.file, pattern))

    def environment(self) -> dict[str, str]:
        """The variables that point a new process at this server and nowhere else."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": WRITE_TOKEN,
            "HF_HOME": str(self.home),
            "HF_HUB_CACHE": str(self.home / "hub"),
            "HF_TOKEN_PATH": str(self.home / "token"),
            "HF_HUB_OFFLINE": "0",
            "TRANSFORMERS_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "DISABLE_SAFETENSORS_CONVERSION": "1",
        }


@contextmanager
def running_hub(home: Path) -> Iterator[Hub]:
    """Start a server, and point this process and its children at it, with an empty cache and no waits in retries."""
    from huggingface_hub import HfFileSystem, constants, file_download, hf_api, hf_hub_url
    from huggingface_hub.utils import _http

    from fsdp_convert.storage.remote import forget_clients

    with Hub(home) as hub, pytest.MonkeyPatch.context() as patch:
        for name, value in hub.environment().items():
            patch.setenv(name, value)
        patch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        # The client reads its environment once, at import.
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_URL_HOSTS": frozenset({"127.0.0.1"}),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_STORED_TOKENS_PATH": str(home / "stored_tokens"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": True,
        }.items():
            patch.setattr(constants, name, value, raising=False)
        # Versions before 1.0 keep their own copy of the template.
        patch.setattr(
            file_download, "HUGGINGFACE_CO_URL_TEMPLATE", constants.HUGGINGFACE_CO_URL_TEMPLATE, raising=False
        )
        assert hf_hub_url("org/name", "file").startswith(hub.url), "downloads would leave this machine"
        patch.setattr(hf_api.api, "endpoint", hub.url)
        patch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
        patch.setattr("fsdp_convert.publish.hub.faults.time", SimpleNamespace(sleep=hub.waits.append))
        HfFileSystem.clear_instance_cache()
        forget_clients()
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            HfFileSystem.clear_instance_cache()


def blob_id(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def content_id(name: str, data: bytes) -> str:
    return hashlib.sha256(data).hexdigest() if name.endswith(LFS_SUFFIXES) else blob_id(data)


def front_matter(text: str) -> dict:
    match = re.match(r"---\n(.*?)\n---\n", text, re.DOTALL)
    return yaml.safe_load(match[1]) if match else {}


def tree_entries(files: dict[str, bytes]) -> dict[str, dict]:
    entries = {}
    for name, data in sorted(files.items()):
        for parent in map(str, Path(name).parents[:-1]):
            entries[parent] = {"type": "directory", "path": parent, "oid": blob_id(parent.encode()), "size": 0}
        entries[name] = {"type": "file", "path": name, "oid": blob_id(data), "size": len(data)}
        if name.endswith(LFS_SUFFIXES):
            entries[name]["lfs"] = {"oid": content_id(name, data), "size": len(data), "pointerSize": 130}
    return entries


REPO = r"([^/]+(?:/[^/]+)?)"
ROUTES = [
    ("GET", "whoami", r"/api/whoami-v2"),
    ("GET", "storage", r"/api(?:/organizations/[^/]+)?/settings/repositories"),
    ("POST", "create_repo", r"/api/repos/create"),
    ("POST", "validate_yaml", r"/api/validate-yaml"),
    ("GET", "auth_check", rf"/api/models/{REPO}/auth-check(/write)?"),
    ("GET", "refs", rf"/api/models/{REPO}/refs"),
    ("GET", "tree", rf"/api/models/{REPO}/tree/([^/]+)(?:/(.+))?"),
    ("POST", "paths_info", rf"/api/models/{REPO}/paths-info/([^/]+)"),
    ("POST", "branch", rf"/api/models/{REPO}/branch/([^/]+)"),
    ("DELETE", "delete_branch", rf"/api/models/{REPO}/branch/([^/]+)"),
    ("POST", "preupload", rf"/api/models/{REPO}/preupload/([^/]+)"),
    ("POST", "commit", rf"/api/models/{REPO}/commit/([^/]+)"),
    ("GET", "xet_token", rf"/api/models/{REPO}/xet-write-token/([^/]+)"),  # served only as a fault
    ("GET", "model_info", rf"/api/models/{REPO}(?:/revision/([^/]+))?"),
    ("POST", "lfs_batch", rf"/{REPO}\.git/info/lfs/objects/batch"),
    ("PUT", "lfs_put", r"/lfs/(\w+)"),
    ("GET", "resolve", rf"/{REPO}/resolve/([^/]+)/(.+)"),
]


class Handler(BaseHTTPRequestHandler):
    """Each route is a method that returns a body, or (status, body, headers)."""

    server: Hub

    def do_GET(self):
        url = urlsplit(self.path)
        self.query = parse_qs(url.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.entry = Request(self.command, unquote(url.path))
        self.server.log.append(self.entry)
        time.sleep(self.server.latency)
        try:
            with self.server.lock:
                answer = self.dispatch(url.path)
        except Refusal as refusal:
            answer = refusal.answer
        if answer is not None:
            self.send(*(answer if isinstance(answer, tuple) else (200, answer, {})))

    do_DELETE = do_HEAD = do_POST = do_PUT = do_GET

    def log_message(self, *arguments):
        pass

    def dispatch(self, path):
        for method, route, pattern in ROUTES:
            if method == self.command.replace("HEAD", "GET") and (match := re.fullmatch(pattern, path)):
                self.entry.route = route
                self.server.before(route)
                fault, message = (self.server.faults.get(route) or [(None, "")]).pop()
                if isinstance(fault, int):
                    raise Refusal(fault, message)
                if fault == "drop":
                    return None
                answer = getattr(self, route)(*(part and unquote(part) for part in match.groups()))
                return None if fault == "drop answer" else answer
        raise Refusal(404, "No such route")

    def send(self, status, body, headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.entry.status, self.entry.sent = status, 0 if self.command == "HEAD" else len(data)
        self.send_response(status)
        kind = "application/octet-stream" if isinstance(body, bytes) else "application/json"
        for name, value in {"Content-Length": len(data), "Content-Type": kind, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data[: self.entry.sent])

    def token(self, required=False):
        given = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if (given or required) and given not in self.server.tokens:
            raise Refusal(401, "Invalid credentials in Authorization header")
        return self.server.tokens.get(given)

    def require_write(self, name):
        owner = name.partition("/")[0]
        if self.token(required=True)["role"] == "read" or (owner != USER and self.server.orgs.get(owner) != "write"):
            raise Refusal(403, f"You don't have the rights to write under {owner}")

    def repo(self, name, *, write=False, download=False):
        token, repo = self.token(), self.server.repos.get(name)
        if repo is None or (repo.private and not token):
            raise Refusal(404 if token else 401, "Repository not found", "RepoNotFound")
        if download and repo.gated and not (token and repo.granted):
            raise Refusal(403 if token else 401, f"Access to model {name} is restricted", "GatedRepo")
        if write:
            self.require_write(name)
        return repo

    def revision(self, name, revision, **access):
        repo = self.repo(name, **access)
        sha = repo.refs.get(revision or "main", revision)
        if sha not in repo.commits:
            raise Refusal(404, "Invalid rev id", "RevisionNotFound")
        return sha, repo.commits[sha]

    def whoami(self):
        plans, token = self.server.plans, self.token(required=True)
        orgs = [{"name": name, "roleInOrg": role, **plans.get(name, {})} for name, role in self.server.orgs.items()]
        return {"type": "user", "name": USER, "orgs": orgs, "auth": {"accessToken": token}, **plans[USER]}

    def storage(self):
        common = {"id": f"{USER}/other", "type": "model", "updatedAt": "2026-01-01T00:00:00.000Z"}
        return [common | row for row in self.server.storage]

    def create_repo(self):
        request = json.loads(self.body)
        name = f"{request.get('organization') or USER}/{request['name']}"
        self.require_write(name)
        answer = {"url": f"{self.server.url}/{name}"}
        if name in self.server.repos:
            return 409, answer, {}
        private = bool(request.get("private")) or request.get("visibility") == "private"
        self.server.add(name, {".gitattributes": b"*.safetensors filter=lfs\n"}, private=private)
        return answer

    def validate_yaml(self):
        card = front_matter(json.loads(self.body)["content"])
        if card.get("license", "mit") not in LICENCES or not re.fullmatch(
            r"[a-z0-9.-]+", card.get("license_name", "a")
        ):
            return 400, {"errors": [{"message": '"license" must be one of those known'}], "warnings": []}, {}
        return {"errors": [], "warnings": []}

    def auth_check(self, name, write):
        self.repo(name, write=bool(write), download=not write)
        return {}

    def refs(self, name):
        heads = self.repo(name).refs.items()
        branches = [{"name": ref, "ref": f"refs/heads/{ref}", "targetCommit": sha} for ref, sha in heads]
        return {"branches": branches, "converts": [], "tags": [], "pullRequests": []}

    def model_info(self, name, revision):
        sha, files = self.revision(name, revision)
        repo = self.repo(name)
        siblings = [{"rfilename": path} for path in sorted(files)]
        if "blobs" in self.query:
            entries = tree_entries(files)
            for sibling in siblings:
                entry = entries[sibling["rfilename"]]
                sibling |= {"size": entry["size"], "blobId": entry["oid"]}
                if "lfs" in entry:
                    sibling["lfs"] = entry["lfs"] | {"sha256": entry["lfs"]["oid"]}
        card = repo.card or front_matter(files.get("README.md", b"").decode())
        settings = {"private": repo.private, "gated": repo.gated and "manual"}
        return {"id": name, "sha": sha, "siblings": siblings, "cardData": card or None, **settings}

    def tree(self, name, revision, folder):
        entries = tree_entries(self.revision(name, revision)[1])
        if folder and entries.get(folder, {}).get("type") != "directory":
            raise Refusal(404, f"{folder} does not exist", "EntryNotFound")
        prefix = f"{folder}/" if folder else ""
        deep = self.query.get("recursive", [""])[0].lower() == "true"
        inside = {path.removeprefix(prefix): entry for path, entry in entries.items() if path.startswith(prefix)}
        return [entry for path, entry in inside.items() if deep or "/" not in path]

    def paths_info(self, name, revision):
        entries = tree_entries(self.revision(name, revision)[1])
        request = json.loads(self.body) if self.body.startswith(b"{") else parse_qs(self.body.decode())
        return [entries[path] for path in request.get("paths", []) if path in entries]

    def resolve(self, name, revision, path):
        self.entry.file = path
        sha, files = self.revision(name, revision, download=True)
        if path not in files:
            return 404, {"error": "Entry not found"}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha}
        data = files[path]
        headers = {"X-Repo-Commit": sha, "ETag": f'"{content_id(path, data)}"', "Accept-Ranges": "bytes"}
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, headers
        start = int(span[1]) if span[1] else max(0, len(data) - int(span[2]))
        stop = min(len(data), int(span[2]) + 1) if span[1] and span[2] else len(data)
        if start >= stop:
            return 416, b"", {"Content-Range": f"bytes */{len(data)}"}
        return 206, data[start:stop], headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}

    def branch(self, name, branch):
        sha, _ = self.revision(name, json.loads(self.body).get("startingPoint"), write=True)
        if branch in self.repo(name).refs:
            raise Refusal(409, "Reference already exists")
        self.repo(name).refs[branch] = sha
        return {}

    def delete_branch(self, name, branch):
        self.revision(name, branch, write=True)
        del self.repo(name).refs[branch]
        return {}

    def preupload(self, name, revision):
        _, files = self.revision(name, revision, write=True)
        request = json.loads(self.body)
        ignored = request.get("gitIgnore", files.get(".gitignore", b"").decode()).splitlines()
        answers = [
            {
                "path": path,
                "uploadMode": "lfs" if path.endswith(LFS_SUFFIXES) else "regular",
                "shouldIgnore": any(fnmatch(path, pattern) for pattern in ignored),
                "oid": content_id(path, files[path]) if path in files else None,
            }
            for path in (file["path"] for file in request["files"])
        ]
        return {"files": answers}

    def lfs_batch(self, name):
        self.repo(name, write=True)
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.server.blobs:
                item["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{item['oid']}?signature=signed"}}
        return {"transfer": "basic", "objects": objects}

    def lfs_put(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise Refusal(400, "The content does not match its hash")
        self.server.blobs[oid] = self.body
        return {}

    def commit(self, name, branch):
        head, files = self.revision(name, branch, write=True)
        files = dict(files)
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit", head) != head:
                raise Refusal(412, "A commit has happened since")
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            if kind == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            if kind == "deletedFile" and files.pop(value["path"], None) is None:
                raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
        sha = self.repo(name).commit(files, branch)
        return {"commitUrl": f"{self.server.url}/{name}/commit/{sha}", "commitOid": sha}
