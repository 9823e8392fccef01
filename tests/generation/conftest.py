import csv
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from mechprobe.cli import main


class Stub(ThreadingHTTPServer):
    """A chat endpoint on loopback. `script(number, body)` may answer in place of a good passage."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = lambda number, body: None
        self.bodies, self.keys, self.sent, self.lock = [], [], [], threading.Lock()
        self.headers = []

    def passage(self, body):
        prompt = body["messages"][0]["content"]
        filler = hashlib.sha256(prompt.encode()).hexdigest()
        return " ".join([prompt.split("Statement: ")[-1], *(filler[i::8] for i in range(8))])

    def completion(self, text, finish="stop", **message):
        choice = {"message": {"content": text, **message}, "finish_reason": finish}
        return 200, {"model": "stub-0613", "choices": [choice]}

    def handle_error(self, request, address):
        """Clients that time out or are killed leave broken pipes."""


class _Handler(BaseHTTPRequestHandler):
    def parse_request(self):
        parsed = super().parse_request()
        self.server.headers.append(str(self.headers))
        return parsed

    def do_POST(self):
        stub, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with stub.lock:
            number = len(stub.bodies)
            stub.bodies.append(body)
            stub.keys.append(self.headers["Authorization"])
        if (answer := stub.script(number, body)) is None:
            stub.sent.append(stub.passage(body))
            answer = stub.completion(stub.passage(body))
        status, content, *headers = answer
        self.send_response(status)
        for name, value in [("Content-Type", "application/json"), *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def no_real_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def _serving():
    with Stub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


stub = pytest.fixture(_serving, name="stub")
other_stub = pytest.fixture(_serving, name="other_stub")


@pytest.fixture
def facts_file():
    return str(Path(__file__).parent / "fixtures" / "facts-v1.csv")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "tasks.csv"


@pytest.fixture
def generate(facts_file, out):
    def run(*options, facts=facts_file, out=out):
        return main(["generate", str(facts), "--out", str(out), *map(str, options)])

    return run


@pytest.fixture
def ask(generate, stub):
    return lambda *options, **paths: generate(
        "--base-url", stub.url, "--model", "stub", *options, **paths
    )


@pytest.fixture
def writers(out):
    def read():
        with out.open(newline="", encoding="utf-8") as file:
            return [row["writer"] for row in csv.DictReader(file)]

    return read
