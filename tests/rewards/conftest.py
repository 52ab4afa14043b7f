import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rlhf.rewards import http as server_module
from rlhf.rewards.http import TRIAL_PROMPT
from tests.rewards.helpers import says


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.time = time.monotonic()
        if TRIAL_PROMPT in str(self.body) and not self.server.has_started:
            self.server.trials.append(self)
            reply = self.server.answer_trial(self.body)
        else:
            self.server.has_started = True
            self.server.requests.append(self)
            reply = self.server.answer(self.body)
        if reply is None:
            return
        status, headers, payload = reply if isinstance(reply, tuple) else (200, {}, reply)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(payload if isinstance(payload, bytes) else json.dumps(payload).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def quick_and_direct(monkeypatch, tmp_path):
    monkeypatch.setattr(server_module, "FIRST_PAUSE", 0.001)
    monkeypatch.setattr(server_module, "LONGEST_PAUSE", 0.01)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # Each client would otherwise read every root certificate.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))


@pytest.fixture
def server(quick_and_direct):
    """`answer_trial` replies to the requests at the start, and `answer` to the rest."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        server.trials, server.has_started = [], False
        server.answer_trial = lambda body: says("Score: 1") if "messages" in body else [1]
        server.released = threading.Event()
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.released.set()
        server.shutdown()
        thread.join()
