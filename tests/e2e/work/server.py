"""A service for tests. Its answers name the process that gave them."""

import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

began = time.monotonic()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def do_GET(self, body=None):
        if self.path == "/crash":
            os._exit(9)
        if self.path.startswith("/sleep/"):
            time.sleep(float(self.path[7:]))
        self.send_response(200 if time.monotonic() - began >= float(os.environ.get("LOADING_S", 0)) else 503)
        if self.path == "/events":
            self.send_header("Connection", "close")
            self.end_headers()
            while True:
                self.wfile.write(b"data: %f\n\n" % time.time())
                self.wfile.flush()
                time.sleep(0.2)
        body = b"%d" % os.getpid() if body is None else body
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        self.do_GET(self.rfile.read(int(self.headers["Content-Length"])))

    def log_message(self, *words):
        pass


ThreadingHTTPServer.request_queue_size = 256
ThreadingHTTPServer(("", int(sys.argv[1])), Handler).serve_forever()
