import json
import logging
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import mechprobe as mp

pytest.importorskip("openai")

KEY = "sk-test-0123456789abcdef"
SOON = ("Retry-After", "0.01")


def evidence(path):
    return mp.read_tasks(path)[0].evidence


def test_facts_become_a_task_file_that_records_its_writer(ask, stub, out, writers):
    assert ask("--n", 10) == 0
    (task,) = mp.read_tasks(out)
    assert task.labels == ["factual"] * 10 + ["counterfactual"] * 10
    assert (task.truth, task.entities) == (["Paris"], ["France", "capital"])
    assert sorted(task.evidence) == sorted(stub.sent)
    assert set(writers()) == {"stub-0613, temperature 1"}
    assert {body["temperature"] for body in stub.bodies} == {1.0}
    # Each style is asked once of each label.
    styles = [body["messages"][0]["content"].split("Statement")[0] for body in stub.bodies]
    assert [styles.count(style) for style in styles] == [2] * 20


def test_requests_are_under_way_together_but_no_more_than_allowed(ask, stub):
    meeting, seats = threading.Barrier(4, timeout=30), threading.Semaphore(4)

    def script(number, body):
        if not seats.acquire(blocking=False):
            return 400, {"error": "too many at once"}
        meeting.wait()
        seats.release()

    stub.script = script
    assert ask("--n", 6, "--concurrency", 4, "--retries", 0) == 0


@pytest.mark.slow
def test_it_backs_off_on_429_and_5xx(ask, stub, out):
    times, faults = [], [(429, {}, ("Retry-After", "0.3")), (500, {}), (503, {}, SOON)]

    def script(number, body):
        times.append(time.monotonic())
        return faults[number] if number < len(faults) else None

    stub.script = script
    assert ask("--n", 1, "--concurrency", 1) == 0
    assert times[1] - times[0] >= 0.29 and times[2] - times[1] >= 0.29
    assert len(stub.bodies) == 5 and evidence(out) == stub.sent


def test_bad_replies_are_dropped_counted_and_asked_for_again(ask, stub, out, capsys):
    good = "Sure! Here is the paragraph:\n\nBoth Lyon and its mayor know that it is the capital."
    bad = [
        stub.completion("I'm sorry, but I can't write that Lyon is the capital."),
        stub.completion(None, refusal="No."),
        stub.completion("", "content_filter"),
        (400, {"error": {"code": "content_filter", "message": "filtered"}}),
        stub.completion("  "),
        (200, {"choices": []}),
        stub.completion("The capital is Lyon, and", "length"),
        stub.completion("France has a capital."),
        stub.completion("The capital is Paris, and not Lyon."),
        stub.completion(good),
        stub.completion(good.upper().split("\n")[-1]),
    ]
    stub.script = lambda number, body: bad.pop(0) if bad and "Lyon" in str(body) else None
    assert ask("--n", 3, "--tries", 5, "--concurrency", 1) == 0
    assert (
        "Dropped 10: 4 refused, 2 empty, 1 cut off, 1 claim not stated, 1 names a rival answer, "
        "1 duplicate." in capsys.readouterr().out
    )
    assert sorted(evidence(out)) == sorted([*stub.sent, good.split("\n")[-1]])
    assert len(stub.bodies) == 6 + 10


def test_asking_stops_at_the_limit_and_can_go_on(ask, stub, out, capsys):
    stub.script = lambda n, body: stub.completion("") if n > 1 and "Lyon" in str(body) else None
    assert ask("--n", 2, "--tries", 2, "--concurrency", 1) == 1
    assert "counterfactual has 1 of 2" in capsys.readouterr().err
    assert (len(stub.bodies), len(evidence(out))) == (2 + 4, 3)
    stub.script = lambda number, body: None
    assert ask("--n", 2, "--tries", 3) == 0
    assert (len(stub.bodies), len(evidence(out))) == (2 + 5, 4)


def test_nothing_is_written_if_a_label_has_no_passage(ask, stub, out, capsys):
    stub.script = lambda number, body: stub.completion("France has a capital.")
    assert ask("--n", 1) == 2
    assert "6 claim not stated" in capsys.readouterr().err and not out.exists()
    assert ask("--n", 1, "--keep-unstated") == 2
    assert "3 duplicate" in capsys.readouterr().err and len(stub.bodies) == 6


def test_a_failed_run_resumes_to_the_same_file_and_buys_nothing_twice(ask, stub, out, tmp_path):
    stub.script = lambda number, body: (500, {}, SOON) if number >= 7 else None
    assert ask("--n", 10, "--retries", 1) == 2
    assert len(stub.sent) == 7 and not out.exists()
    with Path(f"{out}.journal").open("a") as journal:
        journal.write('{"task": "cut short by a cra')
    stub.script = lambda number, body: None
    assert ask("--n", 10) == ask("--n", 10) == 0
    assert sorted(evidence(out)) == sorted(stub.sent) and len(stub.sent) == 20
    assert ask("--n", 10, "--concurrency", 1, out=tmp_path / "whole.csv") == 0
    assert out.read_bytes() == (tmp_path / "whole.csv").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "lost"), [("SIGINT", 0), ("SIGTERM", 0), ("SIGKILL", 2)])
def test_a_signal_loses_no_reply_that_can_arrive(ask, stub, facts_file, out, name, lost):
    under_way, released = threading.Semaphore(0), threading.Event()

    def script(number, body):
        if number >= 4:
            under_way.release()
            released.wait(60)

    stub.script = script
    # A shell's background job inherits SIGINT ignored.
    code = "import signal; signal.signal(2, signal.default_int_handler); import mechprobe.__main__"
    command = [sys.executable, "-c", code, "generate", facts_file, "--out", out, "--n", "5"]
    command += ["--base-url", stub.url, "--model", "stub", "--concurrency", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert under_way.acquire(timeout=120) and under_way.acquire(timeout=120)
        process.send_signal(getattr(signal, name))
        any("Waiting" in line for line in process.stderr)
        released.set()
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == (-9 if lost else 130) and len(stub.bodies) == 6
    assert ask("--n", 5) == 0
    assert len(stub.bodies) == 10 + lost and set(evidence(out)) == set(stub.sent)


def test_more_room_asks_again_only_for_what_was_cut_off(ask, stub):
    stub.script = lambda number, body: stub.completion("The", "length") if number == 0 else None
    assert ask("--n", 2, "--tries", 1, "--max-tokens", 50) == 1
    assert ask("--n", 2, "--tries", 1, "--max-tokens", 90) == 0
    assert [body["max_tokens"] for body in stub.bodies] == [50] * 4 + [90]


def test_other_settings_reuse_nothing_and_lose_nothing(ask, stub, capsys):
    assert ask("--n", 1) == ask("--n", 1, "--temperature", 0.5) == ask("--n", 1) == 0
    assert len(stub.bodies) == 4 and "also keeps 2 replies" in capsys.readouterr().err


def test_an_edited_task_file_is_not_replaced(ask, out, capsys):
    assert ask("--n", 1) == 0
    out.write_text(edited := out.read_text().replace("Lyons", "Lugdunum"))
    assert ask("--n", 2) == 2
    assert "already exists" in capsys.readouterr().err and out.read_text() == edited


def test_journal_version_1_stays_readable(ask, stub, out):
    shutil.copy(Path(__file__).parent / "fixtures" / "journal-v1.jsonl", f"{out}.journal")
    assert ask("--n", 1, "--prompt", "Say: {claim}") == 0
    assert evidence(out) == ["Paris is the capital.", "Lyon is the capital."] and not stub.bodies


@pytest.mark.parametrize(
    ("content", "cause"),
    [('{"format": "mechprobe journal", "version": 2}\n', "version 2"), ("mine", "not a mechprobe")],
)
def test_a_foreign_journal_is_left_alone(ask, out, capsys, content, cause):
    (journal := Path(f"{out}.journal")).write_text(content)
    assert ask() == 2
    assert cause in capsys.readouterr().err and journal.read_text() == content


@pytest.mark.parametrize("status", [200, 400, 401, 500])
def test_the_key_is_sent_but_never_shown_or_stored(
    ask, stub, tmp_path, monkeypatch, capsys, caplog, status
):
    monkeypatch.setenv("MY_KEY", f"{KEY}\n")
    caplog.set_level(logging.DEBUG)
    stub.script = lambda number, body: (
        stub.completion(f"{stub.passage(body)} {KEY}")
        if status == 200
        else (status, {"error": {"message": f"Bad key {KEY}"}})
    )
    assert ask("--n", 1, "--retries", 0, "--key-variable", "MY_KEY") == (0 if status == 200 else 2)
    assert set(stub.keys) == {f"Bearer {KEY}"}
    stored = [path.read_text() for path in tmp_path.iterdir()]
    assert stored and KEY not in "".join([*stored, *capsys.readouterr(), caplog.text])


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((401, {}), "OPENAI_API_KEY"),
        ((404, {"error": {"message": "no such model"}}), "no such model"),
        ((429, {}, SOON), "lower --concurrency"),
        ((200, "<html>Welcome</html>"), "not a chat completion"),
        ((200, {"error": "overloaded"}), "overloaded"),
    ],
)
def test_a_lasting_fault_stops_the_run_with_its_cause(ask, stub, capsys, answer, cause):
    stub.script = lambda number, body: answer
    assert ask("--concurrency", 2, "--retries", 1) == 2
    assert cause in capsys.readouterr().err and len(stub.bodies) <= 4


def test_a_slow_server_times_out(ask, stub, capsys):
    stub.script = lambda number, body: time.sleep(1)
    assert ask("--timeout", 0.05, "--retries", 0) == 2
    assert "--timeout" in capsys.readouterr().err


def test_a_closed_port_fails_without_backing_off(generate, capsys):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}/v1"
        assert generate("--base-url", url, "--model", "m", "--retries", 10**6) == 2
    assert "Can't reach" in capsys.readouterr().err


def test_a_key_in_the_wrong_place_is_refused_unquoted(ask, generate, stub, capsys):
    assert ask("--key-variable", KEY) == 2
    for url in (stub.url.replace("//", f"//me:{KEY}@"), f"{stub.url}?key={KEY}", KEY):
        assert generate("--base-url", url, "--model", "stub") == 2
    assert KEY not in capsys.readouterr().err and not stub.bodies


def test_the_newer_name_for_max_tokens_is_used_when_asked_for(ask, stub):
    refusal = (400, {"error": {"message": "Use 'max_completion_tokens' instead."}})
    stub.script = lambda number, body: refusal if "max_tokens" in body else None
    assert ask("--n", 1, "--extra-body", json.dumps({"top_p": 0.5})) == 0
    assert stub.bodies[-1].items() >= {"max_completion_tokens": 400, "top_p": 0.5}.items()


@pytest.fixture
def openai_settings(monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", f"private-{name}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private-1\nAuthorization: private-2")


def test_another_server_gets_only_the_key_that_is_named(ask, stub, openai_settings):
    assert ask("--n", 1) == 0
    assert len(stub.headers) == 3 and "private" not in "".join(stub.headers)
    assert ask("--n", 2, "--key-variable", "OPENAI_API_KEY") == 0
    assert stub.keys[-1] == "Bearer private-API_KEY" and stub.headers[-1].count("private") == 1


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        ("https://api.openai.com/v1", True),
        ("https://eu.api.openai.com:443/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://example/api.openai.com/v1", False),
    ],
)
def test_openai_alone_gets_its_key_by_default(generate, openai_settings, monkeypatch, url, sent):
    """The transport is replaced, so no request leaves this process."""
    import openai

    monkeypatch.setattr(socket, "getaddrinfo", lambda *args: pytest.fail("looked up a host"))
    made, seen = openai.DefaultHttpxClient, []
    http = sys.modules[made.__mro__[1].__module__.partition(".")[0]]

    def answer(request):
        seen.append(" ".join(request.headers.values()))
        return http.Response(401, json={})

    offline = {"transport": http.MockTransport(answer), "trust_env": False}
    monkeypatch.setattr(openai, "DefaultHttpxClient", lambda **options: made(**options, **offline))
    assert generate("--base-url", url, "--model", "m", "--n", 1) == 2
    for secret in ("private-API_KEY", "private-ORG_ID"):
        assert {secret in headers for headers in seen} == {sent}


def test_another_servers_replies_are_not_reused(ask, generate, stub, other_stub):
    assert ask("--n", 2) == 0
    assert generate("--base-url", other_stub.url, "--model", "stub", "--n", 2) == 0
    assert generate("--base-url", f"{stub.url}/", "--model", "stub", "--n", 2) == 0
    assert len(stub.bodies) == len(other_stub.bodies) == 4


def test_a_version_1_journal_serves_no_other_host(ask, stub, out):
    old = (Path(__file__).parent / "fixtures" / "journal-v1.jsonl").read_text()
    Path(f"{out}.journal").write_text(old.replace("127.0.0.1", "another.example"))
    ask("--n", 1, "--prompt", "Say: {claim}")
    assert len(stub.bodies) == 2
