import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from dist_msml import prepare as entry
from dist_msml.core import workers
from dist_msml.data import fetch
from dist_msml.data.dataset import open_dataset


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, no waiting between retries, and no worker processes unless a test asks for them."""
    monkeypatch.setenv("DIST_MSML_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(fetch, "RETRY_WAITS", (0, 0))
    monkeypatch.setattr(workers, "usable_cores", lambda: 1)
    return tmp_path / "cache"


@pytest.fixture
def two_workers(monkeypatch):
    monkeypatch.setattr(workers, "usable_cores", lambda: 2)
    monkeypatch.setattr(workers, "WORTH_SECONDS", 0)


@pytest.fixture
def prepare(tmp_path, capsys):
    """Run the command, and return the data set, with what the command printed as `.printed`."""
    made = []

    def run(*arguments, out=None):
        made.append(out or tmp_path / f"prepared-{len(made)}")
        entry.main([*map(str, arguments), "--out", str(made[-1])])
        dataset = open_dataset(str(made[-1]))
        dataset.printed = capsys.readouterr().out
        return dataset

    return run


@pytest.fixture
def refused(tmp_path):
    """Run the command, check that it fails and leaves nothing, and return its message."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            entry.main([*map(str, arguments), "--out", str(tmp_path / "never" / "made")])
        assert not (tmp_path / "never").exists()
        return str(stop.value)

    return run


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        name = self.path.partition("?")[0].rpartition("/")[2]
        self.server.hits[name] += 1
        faults = self.server.faults.get(name)
        fault = faults.pop(0) if faults else None
        if isinstance(fault, int):
            return self.send_error(fault)
        span = self.server.ranges and fault != "whole" and self.headers["Range"]
        if fault in (None, "whole") and not span:
            return super().do_GET()
        whole = Path(self.translate_path(self.path)).read_bytes()
        if span:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            whole = whole[first : last + 1]
        bodies = {None: whole, "page": b"<!DOCTYPE html><p>Quota exceeded"}
        body = bodies.get(fault, whole[: len(whole) // 2])
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", str(len(whole if fault == "cut" else body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `.root` on loopback. `.faults[file]` lists what to answer first: a status, "cut" or "page".

    It heeds byte ranges once `.ranges` is set, except at the fault "whole".
    """
    root = tmp_path / "served"
    root.mkdir()
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", fetch.CONNECTIONS)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=root)) as httpd:
        httpd.root, httpd.url = root, f"http://127.0.0.1:{httpd.server_port}"
        httpd.hits, httpd.faults, httpd.ranges = Counter(), {}, False
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()
