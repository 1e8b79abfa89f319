"""An HTTP server on loopback that fails as it is told to."""

import collections
import contextlib
import gzip
import http.server
import re
import socket
import struct
import threading
import zlib


class Server(http.server.ThreadingHTTPServer):
    """Serves `files`. Each GET of a name takes the next of `faults[name]`, if there is one.

    A fault is a status, "stall", or ("cut" | "reset", the bytes to send first).
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {}
        self.faults = collections.defaultdict(list)
        self.requests = []  # The name and the first byte of each GET.
        self.ranges = self.etags = True
        self.chunked = self.compresses = False
        self.retry_after = None
        self.tells_length = True  # Otherwise the body ends where the connection does.
        self.headers = {}  # Sent with every file.
        self.encode = lambda data: gzip.compress(data, mtime=0)
        self.replacements = {}  # What a file becomes after a fault in its body.
        self.stopping = threading.Event()

    def url(self, name):
        return f"http://127.0.0.1:{self.server_port}/{name}"

    def handle_error(self, request, client_address):
        pass  # Clients hang up on purpose.


@contextlib.contextmanager
def serving():
    with Server() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        try:
            yield server
        finally:
            server.stopping.set()
            server.shutdown()
            thread.join()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *args):
        pass

    def do_HEAD(self):
        self._begin(self.path[1:])

    def do_GET(self):
        name, server = self.path[1:], self.server
        server.requests.append((name, self._range()[0]))
        fault = server.faults[name].pop(0) if server.faults[name] else None
        if fault == "stall":
            server.stopping.wait(10)
            return
        if isinstance(fault, int):
            self._refuse(fault)
            return
        body = self._begin(name)
        how, count = fault or (None, len(body))
        if how and name in server.replacements:
            server.files[name] = server.replacements.pop(name)
        if server.chunked:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(body[:count]), body[:count]))
            self.wfile.write(b"" if how else b"0\r\n\r\n")
        else:
            self.wfile.write(body[:count])
        if how == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()

    def _range(self):
        match = self.server.ranges and re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        return (int(match[1]), int(match[2]) + 1 if match[2] else None) if match else (0, None)

    def _refuse(self, status):
        self.send_response(status)
        if self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)
        self.send_header("Content-Length", "0")
        self.send_header("Connection", "close")
        self.end_headers()

    def _begin(self, name):
        server = self.server
        if name not in server.files:
            self._refuse(404)
            return b""
        whole = server.encode(server.files[name]) if server.compresses else server.files[name]
        start, end = self._range()
        body = whole[start:end]
        self.send_response(206 if start or end else 200)
        if start or end:
            self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(whole)}")
        if server.etags:
            self.send_header("ETag", f'"{zlib.crc32(whole)}"')
        encoding = {"Content-Encoding": "gzip"} if server.compresses else {}
        for header, value in (encoding | server.headers).items():
            self.send_header(header, value)
        if server.chunked:
            self.send_header("Transfer-Encoding", "chunked")
        elif server.tells_length:
            self.send_header("Content-Length", len(body))
        self.send_header("Connection", "close")
        self.end_headers()
        return body
