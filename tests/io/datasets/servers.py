"""A loopback HTTP server that replaces the URLs in the dataset registry."""

import hashlib
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

from oscmfh.io.datasets.registry import DATASET_REGISTRY


@contextmanager
def serve_datasets_locally(monkeypatch, data_directory, content):
    """Yield the server's state: set `body`, `status`, `headers`, or the callback `on_request`.

    `paths` lists the requested paths. A mirror's path is /NAME/mirror-N.
    """
    state = SimpleNamespace(
        body=content, status=200, headers={}, on_request=lambda: None, request_count=0, paths=[]
    )

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.request_count += 1
            state.paths.append(self.path)
            state.on_request()
            if state.status:
                self.send_response(state.status)
                self.send_header("Content-Length", str(max(len(content), len(state.body))))
                for name, value in state.headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(state.body)

        def log_message(self, *_):
            pass

    checksums = {
        "sha256": hashlib.sha256(content).hexdigest(),
        "git-blob": hashlib.sha1(f"blob {len(content)}\0".encode() + content).hexdigest(),
    }
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("OSCMFH_DATA", str(data_directory))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name, entry in DATASET_REGISTRY.items():
            if entry.remote:
                url = f"http://127.0.0.1:{server.server_port}/{name}"
                mirrors = tuple(f"{url}/mirror-{index}" for index in range(len(entry.remote.mirrors)))
                checksum = checksums[entry.remote.algorithm]
                remote = replace(entry.remote, url=url, mirrors=mirrors, checksum=checksum)
                monkeypatch.setitem(DATASET_REGISTRY, name, replace(entry, remote=remote))
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield state
        finally:
            server.shutdown()
            thread.join()
