"""An HTTP server on loopback, for the tests and the benchmark that download."""

import contextlib
import functools
import gzip
import http.server
import threading
import time
import urllib.parse
from pathlib import Path


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves a directory, and a few paths that simulate faulty servers."""

    def do_GET(self):
        self.server.requested_paths.append(self.path)
        if self.path.startswith("/to/"):
            self.send_response(302)
            self.send_header("Location", self.path.removeprefix("/to/"))
            self.end_headers()
        elif self.path in ("/trickle", "/endless"):
            self.send_response(200)
            self.end_headers()
            with contextlib.suppress(OSError):
                while True:
                    self.wfile.write(b"x" if self.path == "/trickle" else bytes(2**16))
                    if self.path == "/trickle":
                        time.sleep(0.05)
        elif self.path.startswith("/busy/"):  # /busy/<status>/<failures>/<Retry-After>/<file>
            status, failure_count, retry_after, name = self.path.split("/")[2:]
            if self.server.requested_paths.count(self.path) <= int(failure_count):
                self.send_content(int(status), {"Retry-After": urllib.parse.unquote(retry_after)})
            else:
                self.send_content(200, {}, self.read_file(name))
        elif self.path.startswith("/gzip/"):
            content = gzip.compress(self.read_file(self.path))
            self.send_content(200, {"Content-Encoding": "gzip"}, content)
        elif self.path.startswith("/header/"):
            self.send_content(200, {"Link": "x" * 50_000}, self.read_file(self.path))
        else:
            super().do_GET()

    def read_file(self, path):
        return Path(self.directory, Path(path).name).read_bytes()

    def send_content(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def serve(directory):
    """Serves `directory`, and yields the base URL and the growing list of requested paths."""
    with Server(("127.0.0.1", 0), functools.partial(Handler, directory=directory)) as server:
        server.requested_paths = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.requested_paths
        finally:
            server.shutdown()
