"""An HTTP server for a folder, with latency, a capped rate and faults. The benchmarks use it too."""

import collections
import contextlib
import http.server
import re
import socket
import threading
import time
from urllib.parse import unquote, urlsplit


class Server(http.server.ThreadingHTTPServer):
    """Each GET of a name takes the next of `faults[name]`, which is a status or "cut"."""

    request_queue_size = 256

    def __init__(self, folder, latency, rate):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.latency, self.rate = folder, latency, rate
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.ranges = self.heads = self.lengths = self.etags = True
        self.faults = collections.defaultdict(list)
        self.sent = []  # The name, first byte and length of each body.
        self.active = self.most_active = 0
        self.lock, self._free_at = threading.Lock(), 0

    def take_bytes(self):
        """How many have been sent since the last call."""
        sent, self.sent = self.sent, []
        return sum(length for _, _, length in sent)

    def wait_for_link(self, size):
        with self.lock:
            end = self._free_at = max(self._free_at, time.monotonic() - 0.005) + size / self.rate
        time.sleep(max(end - time.monotonic(), 0))

    def handle_error(self, request, client_address):
        pass  # Clients hang up on purpose.


@contextlib.contextmanager
def serving(folder, latency=0, rate=None):
    with Server(folder, latency, rate) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self._begin(None if self.server.heads else 403)

    def do_GET(self):
        server, faults = self.server, self.server.faults[self._name()]
        with server.lock:
            fault = faults.pop(0) if faults else None
        start, body = self._begin(fault)
        server.sent.append((self._name(), start, len(body)))
        body = body[: len(body) // 2] if fault == "cut" else body
        for at in range(0, len(body), 1 << 17):
            if server.rate:
                server.wait_for_link(len(body[at : at + (1 << 17)]))
            self.wfile.write(body[at : at + (1 << 17)])
        if fault == "cut" or not server.lengths:
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)  # A forked worker may have the socket too.

    def _name(self):
        return unquote(urlsplit(self.path).path[1:])

    def _begin(self, fault):
        server, path = self.server, self.server.folder / self._name()
        with server.lock:
            server.active += 1
            server.most_active = max(server.most_active, server.active)
        time.sleep(server.latency)
        with server.lock:
            server.active -= 1
        if isinstance(fault, int) or not path.exists():
            return self._head(fault or 404, {"Content-Length": 0})
        if path.is_dir():
            page = "".join(f'<a href="{each.name}">file</a>' for each in path.iterdir()).encode()
            return self._head(200, {"Content-Length": len(page), "Content-Type": "text/html"}, 0, page)
        status, headers = path.stat(), {"Accept-Ranges": "bytes"} if server.ranges else {}
        start, stop = 0, status.st_size
        if match := server.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(match[1]), min(int(match[2] or stop) + 1, stop)
            if start >= stop:
                return self._head(416, {"Content-Length": 0})
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        headers |= {"ETag": f'"{status.st_mtime_ns}"'} if server.etags else {}
        headers |= {"Content-Length": stop - start} if server.lengths else {"Connection": "close"}
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(stop - start if self.command == "GET" else 0)
        return self._head(206 if match else 200, headers, start, body)

    def _head(self, status, headers, start=0, body=b""):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        return start, memoryview(body)
