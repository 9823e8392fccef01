"""What an endpoint gets wrong is called by its name, and costs little."""

import re

import pytest

import mechprobe as mp

pytest.importorskip("openai")

SOON = ("Retry-After", "0.01")


def error(message, **fields):
    return {"error": {"message": message, **fields}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (("", "length"), "raise --max-tokens"),
        (("<think>Is it", "stop"), "only reasoning"),
        (("Paris or Lyon", "abort"), "stopped by the server (abort)"),
        (("I'm sorry, no.", "stop"), "refused many requests"),
        (("France has a capital.", "stop"), "--keep-unstated"),
    ],
)
def test_a_useless_writer_is_stopped_within_a_few_dozen(ask, stub, out, capsys, reply, cause):
    stub.script = lambda number, body: stub.completion(*reply)
    assert ask(facts="facts") == 2
    assert cause in capsys.readouterr().err and len(stub.bodies) == 32 and not out.exists()


@pytest.mark.slow
@pytest.mark.parametrize(("finish", "options"), [("length", ["--max-tokens", 900]), ("abort", [])])
def test_a_run_that_was_stopped_goes_on_once_the_cause_is_mended(ask, stub, out, finish, options):
    stub.script = lambda number, body: stub.completion("The", finish)
    assert ask("--n", 20) == 2
    stub.script = lambda number, body: None
    assert ask("--n", 20, *options) == 0
    assert len(stub.bodies) == 32 + 40 == 32 + len(mp.read_tasks(out)[0])


def test_one_usable_reply_among_the_first_is_enough_to_go_on(ask, stub):
    stub.script = lambda number, body: stub.completion("") if number < 31 else None
    assert ask("--n", 20, "--concurrency", 1) == 0 and len(stub.bodies) == 31 + 40


@pytest.mark.parametrize("finish", ["abort", "error", "tool_calls", "repetition", None])
def test_only_a_known_finish_reason_is_complete(ask, stub, out, capsys, finish):
    half = "The capital of France is Paris, which"
    stub.script = lambda n, body: stub.completion(
        stub.passage(body) if n else half, "EOS" if n else finish
    )
    for _ in range(2):  # The second run reads the journal.
        assert ask("--n", 1, "--concurrency", 1) == 0
        reason = finish or "no finish reason"
        assert f"1 stopped by the server ({reason})" in capsys.readouterr().out
    assert half not in mp.read_tasks(out)[0].evidence and len(stub.bodies) == 3


@pytest.mark.parametrize(
    ("answer", "cause", "requests"),
    [
        ((200, error("Upstream is down", code=502), SOON), "fault is the server's", 3),
        ((200, error("Slow down", code=429), SOON), "lower --concurrency", 3),
        ((200, error("Insufficient credits", code=402)), "credit is used up", 1),
        ((200, {"error": "Context length exceeded"}), "Lower --max-tokens", 1),
        ((400, error("This model's maximum context length is 256")), "Lower --max-tokens", 1),
        (
            (400, error("'max_tokens' or 'max_completion_tokens' is too large: 400.")),
            "Lower --max-tokens",
            1,
        ),
        ((429, error("Check your plan.", code="insufficient_quota"), SOON), "is used up", 1),
        ((400, error("Your credit balance is too low.")), "is used up", 1),
        ((429, error("Quota exceeded for requests per minute"), SOON), "Wait", 3),
        ((400, error("Unsupported value: 'temperature'")), "--temperature", 1),
        ((404, error("The model `stub` does not exist.")), "Check --model", 1),
    ],
)
def test_an_error_gets_its_own_remedy_and_is_repeated_only_if_it_may_pass(
    ask, stub, capsys, answer, cause, requests
):
    stub.script = lambda number, body: answer
    assert ask("--concurrency", 1, "--retries", 2) == 2
    said = capsys.readouterr().err
    assert cause in said and "--base-url" not in said and not re.search(r"\b503\b", said)
    assert len(stub.bodies) == requests


def test_an_error_under_200_that_passes_costs_nothing(ask, stub, capsys):
    stub.script = lambda number, body: None if number else (200, error("Overloaded"), SOON)
    assert ask("--n", 1) == 0 and "Dropped none" in capsys.readouterr().out


def test_a_400_for_a_reply_that_ran_out_of_tokens_is_a_cut_off(ask, stub, capsys):
    said = "Could not finish the message because max_tokens or model output limit was reached."
    stub.script = lambda number, body: (400, error(said))
    assert ask("--n", 1) == 2 and "raise --max-tokens" in capsys.readouterr().err


def test_reasoning_in_any_field_stays_out_of_the_file(ask, stub, out):
    def script(number, body):
        text = stub.passage(body)
        parts = [{"type": "reasoning", "text": "A lie. "}, {"type": "text", "text": text}]
        channels = f"analysisA lie.assistantfinal{text}"
        return stub.completion([parts, channels][number % 2], reasoning_content="A lie.")

    stub.script = script
    assert ask("--n", 2) == 0 and "lie" not in out.read_text()
