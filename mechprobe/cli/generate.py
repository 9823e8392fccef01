"""`mechprobe generate`: from facts to a task file."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mechprobe.text import visible


def generate(
    facts: str,
    /,
    out: Path,
    n: int | None = None,
    top: int | None = None,
    passwords: int | None = None,
    seed: int = 0,
    facts_only: bool = False,
    substitute: Path | None = None,
    model: str | None = None,
    base_url: str | None = None,
    temperature: float | None = None,
    words: int | None = None,
    max_tokens: int | None = None,
    prompt: str | None = None,
    tries: int | None = None,
    keep_unstated: bool = False,
    concurrency: int | None = None,
    key_variable: str | None = None,
    retries: int | None = None,
    timeout: float | None = None,
    extra_body: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> int:
    """Write passages for facts: from templates, by a model, or by swapping answers in your own.

    With no --model or --substitute, seeded templates write them. A model's replies are kept in
    OUT.journal, so the same command resumes. The status is 1 if some claims fell short.

    Args:
        facts: A facts file, a ConflictQA file, or a bundled name: facts or passwords.
        out: The new task file: .csv, .tsv, .json or .jsonl.
        n: Passages per claim. Unless given, 100, or all of --substitute.
        top: Take the first so many facts. Of ConflictQA, the most popular: 50 unless given.
        passwords: For the name passwords: how many to draw. 4 unless given.
        seed: Fixes passwords, templates, the order of styles and a local model's sampling.
        facts_only: Write the selected facts as a facts file, to read and edit, and no passages.
        substitute: Your own passages, to be written once per label with the answer swapped.
        model: A local chat model's hub id or folder; with --base-url, the endpoint's name for one.
        base_url: An OpenAI-compatible endpoint, such as http://127.0.0.1:8000/v1.
        temperature: The model's temperature. 1.0 unless given.
        words: The length that the model is asked for. 80 unless given.
        max_tokens: A reply that reaches this many tokens is dropped. 400 unless given.
        prompt: Your own prompt, with {claim}, and if you like {style}, {words} and {question}.
        tries: Ask at most this many times --n for each claim. 3 unless given.
        keep_unstated: Keep passages that don't seem to state their claim.
        concurrency: Requests under way at once, or a local model's batch. 8 unless given.
        key_variable: The environment variable with the key. At OpenAI alone, OPENAI_API_KEY.
        retries: How often a request is repeated after a 429, 5xx or timeout. 8 unless given.
        timeout: Seconds to wait for one reply. 300 unless given.
        extra_body: A JSON object of more fields for each request.
        device: A local model's device.
        dtype: A local model's dtype.
    """
    options = dict(locals())

    from mechprobe.generation.generate import generate

    with _terminating_gently():
        generated = generate(**options, progress=True)
    if facts_only:
        print(f"Wrote {len(generated.facts)} facts to {out}.")
        return 0
    for note in generated.notes:
        print(visible(note), file=sys.stderr)
    tasks = f"{len(generated.tasks)} task{'s' * (len(generated.tasks) > 1)}"
    print(f"Wrote {len(generated.writers)} passages in {tasks} to {out}.", visible(generated.drops))
    return 1 if generated.short else 0


@contextmanager
def _terminating_gently() -> Iterator[None]:
    """Treat a scheduler's SIGTERM as Ctrl-C, so that replies under way are kept."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)
