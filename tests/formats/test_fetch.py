"""Zip files and the Hub's protocol, against a server on loopback."""

import hashlib
import http.server
import io
import json
import os
import subprocess
import threading
import zipfile
from urllib.parse import unquote

import pytest
from builders import make_dataset, snapshot

import retime_nb as rt
from retime_nb.formats import fetching


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = unquote(self.path.partition("?")[0])
        self.server.requests.append(path)
        body = self.server.files.get(path)
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", len(body or b"") + self.server.lost_bytes)
        self.send_header("ETag", f'"{hashlib.sha1(body or b"").hexdigest()}"')
        self.send_header("X-Repo-Commit", path.partition("/resolve/")[2][:40])
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("RETIME_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {}
        server.requests = []
        server.lost_bytes = 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("prefix", "fragment", "name"),
    [("", "", "my cubes"), ("data/pick/", "", "pick"), ("a/b/", "&path=a/b", "b")],
)
def test_a_zip_is_fetched_once(server, retime, demo, tmp_path, prefix, fragment, name):
    files = {f"{prefix}{path}": content for path, content in snapshot(demo).items()}
    body = server.files["/my cubes.zip"] = zipped(files | {"__MACOSX/._data": b""})
    url = f"{server.url}/my cubes.zip#sha256={hashlib.sha256(body).hexdigest().upper()}{fragment}"
    dataset = rt.open_dataset(url)
    assert dataset.name == name and snapshot(dataset.path) == snapshot(demo)
    assert rt.DrawPlan.from_config({"datasets": [url]}).names[0] == name
    assert retime("convert", url, tmp_path / "out", "--to", "zarr", "--num-episodes", 1).status == 0
    assert len(server.requests) == 1


def link():
    entry = zipfile.ZipInfo("link")
    entry.external_attr = 0o120777 << 16
    return entry


@pytest.mark.parametrize(
    ("body", "fragment", "words"),
    [
        (None, "", "404"),
        (b"<html>Please log in</html>", "", "zip file"),
        (zipped({"a": b"1"}), "#sha256=" + "0" * 64, "checksum"),
        (zipped({"a": b"1", "../../out.txt": b"1"}), "", "outside"),
        (zipped({"/out.txt": b"1"}), "", "outside"),
        (zipped({"a\\..\\..\\out.txt": b"1"}), "", "outside"),
        (zipped({link(): b"../.."}), "", "is a link"),
        (zipped({"a": bytes(20_000)}), "", "unpacked, is larger than the limit"),
        (bytes(20_000), "", "larger than the limit"),
    ],
    ids=range(9),
)
def test_refusals_leave_nothing(server, retime, tmp_path, monkeypatch, body, fragment, words):
    monkeypatch.setattr(fetching, "MAX_BYTES", 10_000)
    server.files["/data.zip"] = body
    result = retime("info", f"{server.url}/data.zip{fragment}")
    assert result.status == 1 and words in result.err
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} <= {".lock"}


def test_a_broken_download_is_not_cached(server, demo):
    server.files["/d.zip"] = zipped(
        {str(path): content for path, content in snapshot(demo).items()}
    )
    server.lost_bytes = 10
    with pytest.raises(rt.DataError, match="connection ended"):
        rt.open_dataset(f"{server.url}/d.zip")
    server.lost_bytes = 0
    assert len(rt.open_dataset(f"{server.url}/d.zip")) == 6


def serve_revision(server, revision, commit, root):
    files = {str(path): content for path, content in snapshot(root).items()}
    info = {"id": "lab/cubes", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
    info |= dict.fromkeys(["private", "downloads", "likes"], 0) | {"tags": []}
    tree = [
        {
            "type": "file",
            "path": name,
            "size": len(content),
            "oid": hashlib.sha1(content).hexdigest(),
        }
        for name, content in files.items()
    ]
    for path, answer in {f"/revision/{revision}": info, f"/tree/{commit}": tree}.items():
        server.files[f"/api/datasets/lab/cubes{path}"] = json.dumps(answer).encode()
    for name, content in files.items():
        server.files[f"/datasets/lab/cubes/resolve/{commit}/{name}"] = content


def test_the_hub(server, retime_command, tmp_path):
    for count, revision in enumerate(["main", "v3.0", "refs/pr/1"], 1):
        root = make_dataset(tmp_path / str(count), [4] * count, camera=None)
        serve_revision(server, revision, str(count) * 40, root)
    env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    env |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}

    def retime(*arguments, **more):
        return subprocess.run(
            [*retime_command, *arguments], env=env | more, capture_output=True, text=True
        )

    def episodes(address, **more):
        result = retime("info", address, "--json", **more)
        assert result.returncode == 0 and json.loads(result.stdout)["name"] == "cubes", (
            result.stderr
        )
        return json.loads(result.stdout)["episodes"]

    assert episodes("hf://lab/cubes") == 1  # there is no tag yet
    tags = [
        {"name": v, "ref": f"refs/tags/{v}", "targetCommit": "2" * 40} for v in ("v2.1", "v3.0")
    ]
    refs = {"branches": [], "converts": [], "tags": tags}
    server.files["/api/datasets/lab/cubes/refs"] = json.dumps(refs).encode()
    assert episodes("hf://lab/cubes") == episodes("hf://lab/cubes", HF_HUB_OFFLINE="1") == 2
    assert episodes("hf://lab/cubes@refs/pr/1") == 3

    cache = tmp_path / "lerobot/hub/datasets--lab--cubes/snapshots"
    before = snapshot(cache)
    assert "Hub's snapshot" in retime("stats", "hf://lab/cubes", "--write").stderr
    assert before and snapshot(cache) == before
    make_dataset(tmp_path / "lerobot/lab/cubes", [4] * 5, camera=None)  # recorded on this machine
    assert episodes("hf://lab/cubes") == 5
    absent = retime("info", "hf://lab/spheres")
    assert absent.returncode == 1 and "Cannot fetch hf://lab/spheres" in absent.stderr
    with pytest.raises(rt.UsageError, match="expected hf://org/name"):
        rt.open_dataset("hf://cubes")
