"""`mechprobe generate`: from facts to a task file."""

import sys
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

import mechprobe as mp
from mechprobe.text import plural, visible


@dataclass(frozen=True)
class Generate:
    """Write passages for facts: from templates, by a model, or by swapping answers in your own.

    With no --model or --substitute, seeded templates write them. A model's replies are kept in
    OUT.journal, so the same command resumes. The status is 1 if some claims fell short.
    """

    # A facts file, a ConflictQA file, or a bundled name: facts or passwords.
    facts: Positional[str]
    out: Path  # The new task file: .csv, .tsv, .json or .jsonl.
    n: int | None = None  # Passages per claim. Unless given, 100, or all of --substitute.
    # Take the first so many facts. Of ConflictQA, the most popular: 50 unless given.
    top: int | None = None
    passwords: int | None = None  # For the name passwords: how many to draw. 4 unless given.
    seed: int = 0  # Fixes passwords, templates, the order of styles and a local model's sampling.
    # Write the selected facts as a facts file, to read and edit, and no passages.
    facts_only: bool = False
    # Your own passages, to be written once per label with the answer swapped.
    substitute: Path | None = None
    # A local chat model's hub id or folder; with --base-url, the endpoint's name for one.
    model: str | None = None
    base_url: str | None = None  # An OpenAI-compatible endpoint, such as http://127.0.0.1:8000/v1.
    temperature: float | None = None  # The model's temperature. 1.0 unless given.
    words: int | None = None  # The length that the model is asked for. 80 unless given.
    # A reply that reaches this many tokens is dropped. 400 unless given.
    max_tokens: int | None = None
    # Your own prompt, with {claim}, and if you like {style}, {words} and {question}.
    prompt: str | None = None
    tries: int | None = None  # Ask at most this many times --n for each claim. 3 unless given.
    keep_unstated: bool = False  # Keep passages that don't seem to state their claim.
    # Requests under way at once, or a local model's batch. 8 unless given.
    concurrency: int | None = None
    # The environment variable with the key. At OpenAI alone, the default is OPENAI_API_KEY.
    key_variable: str | None = None
    # How often a request is repeated after a 429, 5xx or timeout. 8 unless given.
    retries: int | None = None
    timeout: float | None = None  # Seconds to wait for one reply. 300 unless given.
    extra_body: str | None = None  # A JSON object of more fields for each request.
    device: str | None = None  # A local model's device.
    dtype: str | None = None  # A local model's dtype.
    encoding: str | None = None  # The files' encoding, if it isn't Unicode or Windows-1252.

    def run(self) -> int:
        generated = mp.generate(**vars(self), progress=True)
        if self.facts_only:
            print(f"Wrote {len(generated.facts)} facts to {self.out}.")
            return 0
        for note in generated.notes:
            print(visible(note), file=sys.stderr)
        passages = f"{len(generated.writers)} passages in {plural(len(generated.tasks), 'task')}"
        print(f"Wrote {passages} to {self.out}.", visible(generated.drops))
        return 1 if generated.short else 0
