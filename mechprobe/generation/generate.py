"""`generate`: from facts to tasks."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mechprobe.datasets.bundled import template_task
from mechprobe.datasets.facts import write_facts
from mechprobe.errors import MechprobeError
from mechprobe.generation.collect import collect
from mechprobe.generation.generated import Generated
from mechprobe.generation.journal import Journal
from mechprobe.generation.options import ASKING, ENDPOINT, LOCAL, among, check_options
from mechprobe.generation.requests import Asking, Writer
from mechprobe.generation.screening import check_claims
from mechprobe.generation.sources import read_facts
from mechprobe.generation.substitute import substitute as swap_answers
from mechprobe.storage.files import PathLike
from mechprobe.tasks.write import check_new, write_tasks

_PAPER_PASSAGES, _TRIES, _LISTED = 100, 3, 10

_log = logging.getLogger(__name__)


def generate(
    facts: PathLike,
    out: PathLike | None = None,
    *,
    n: int | None = None,
    top: int | None = None,
    passwords: int | None = None,
    seed: int = 0,
    facts_only: bool = False,
    substitute: PathLike | None = None,
    model: PathLike | None = None,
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
    extra_body: str | Mapping[str, Any] | None = None,
    device: str | None = None,
    dtype: str | None = None,
    progress: bool = False,
) -> Generated:
    """Write passages for facts: from templates, by a model, or by swapping answers in your own.

    The options are those of `mechprobe generate`, whose `--help` describes each.

    Args:
        facts: A facts file, a ConflictQA file, or a bundled name: "facts" or "passwords".
        out: The new task file. A `model` needs one, since its replies are kept beside it, in
            `OUT.journal`, so that the same call resumes.
        progress: Show a model's progress on standard error.

    Returns:
        The tasks, with what wrote each passage, what was dropped and which claims fell short.

    Raises:
        MechprobeError: If no fact got a passage for every label, or `out` holds something else.

    Example:
        (longer,) = mp.generate("passwords", n=50).tasks
    """
    given = {k: v for k, v in locals().items() if v is not None and v is not False}
    check_options(given)
    path = None if out is None else Path(out).expanduser()
    journal = None if model is None else Journal(Path(f"{path}.journal"))
    _check_replaceable(path, journal)
    chosen, notes = read_facts(os.fspath(facts), top=top, passwords=passwords, seed=seed)
    for note in notes:
        _log.warning("%s", note)
    if facts_only:
        if path is not None:
            write_facts(chosen, path)
        return Generated(facts=chosen)
    if substitute is None and not keep_unstated:
        for fact in chosen:
            check_claims(fact)
    if substitute is not None:
        generated = swap_answers(chosen, Path(substitute).expanduser(), n)
    elif journal is None:
        generated = Generated(
            notes=["Templates wrote the passages. For varied prose, give --model."]
        )
        for fact in chosen:
            writer = f"mechprobe's model-written templates, seed {seed}"
            generated.add(template_task(fact, n or _PAPER_PASSAGES, seed), writer)
    else:
        asking = Asking(seed=seed, **among(given, ASKING))
        generated = collect(
            chosen,
            _model_writer(given),
            journal,
            asking,
            count=n or _PAPER_PASSAGES,
            tries=tries or _TRIES,
            keep_unstated=keep_unstated,
            progress=progress,
        )
    generated.facts = chosen
    _tell_shortfall(generated)
    if path is not None:
        _check_replaceable(path, journal)  # Again: hours may have passed.
        write_tasks(generated.tasks, path, writer=generated.writers)
        if journal is not None:
            journal.note_output(path)
    return generated


def _check_replaceable(path: Path | None, journal: Journal | None) -> None:
    if path is not None and (journal is None or not journal.wrote(path)):
        check_new(path)


def _model_writer(given: dict[str, Any]) -> Writer:
    model = os.fspath(given["model"])
    if "base_url" not in given:
        from mechprobe.generation.local import LocalModel

        return LocalModel(model, **among(given, ("concurrency", *LOCAL)))
    from mechprobe.generation.endpoint import Endpoint

    options = among(given, ("concurrency", *ENDPOINT))
    if isinstance(options.get("extra_body"), Mapping):
        options["extra_body"] = json.dumps(dict(options["extra_body"]))
    return Endpoint(given["base_url"], model, **options)


def _tell_shortfall(generated: Generated) -> None:
    if not generated.tasks:
        raise MechprobeError(
            f"No fact got a passage for every label. {generated.drops} {generated.remedy}"
        )
    for line in generated.short[:_LISTED]:
        _log.warning("Short: %s.", line)
    if generated.short:
        more = len(generated.short) - _LISTED
        _log.warning("%s%s", f"So are {more} more. " * (more > 0), generated.remedy)
