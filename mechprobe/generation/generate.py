"""`generate`: from facts to tasks."""

import json
import logging
import os
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from mechprobe.datasets.bundled import template_task
from mechprobe.datasets.facts import write_facts
from mechprobe.errors import MechprobeError
from mechprobe.generation.collect import collect
from mechprobe.generation.filtering import check_claims
from mechprobe.generation.generated import Generated
from mechprobe.generation.journal import Journal
from mechprobe.generation.requests import Asking, Writer
from mechprobe.generation.sources import read_facts
from mechprobe.generation.substitute import substitute as swap_answers
from mechprobe.storage.files import PathLike
from mechprobe.tasks.write import check_new, write_tasks

_PAPER_PASSAGES, _TRIES, _MOST_WARNINGS = 100, 3, 10
_ASKING = ("prompt", "words", "temperature", "max_tokens")
_ENDPOINT = ("key_variable", "retries", "timeout", "extra_body")
_LOCAL = ("device", "dtype")
_ANY_MODEL = (*_ASKING, "tries", "keep_unstated", "concurrency")
_LEAST = dict.fromkeys(("n", "top", "words", "max_tokens", "tries", "concurrency"), 1)
_LEAST |= {"passwords": 2, "retries": 0}
_PATH = str | os.PathLike
_PURPOSE = "generate writes passages for facts. For what a model says to a task, see mp.reply"
# The types that each option takes, and the remedy for any other.
_TYPES: dict[str, tuple[Any, str]] = {
    "facts": (_PATH, f'a facts file, "facts" or "passwords". {_PURPOSE}'),
    "out": (_PATH, f"the path of a new task file. {_PURPOSE}"),
    "substitute": (_PATH, "a file's path"),
    "model": (_PATH, "a hub id, a folder or a server's name for a model"),
    **dict.fromkeys(("base_url", "prompt", "key_variable", "encoding"), (str, "text")),
    **dict.fromkeys(("temperature", "timeout"), (Real, "a number")),
    "seed": (Integral, "a whole number"),
    "extra_body": (str | Mapping, "a JSON object"),
}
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
    encoding: str | None = None,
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
    given |= {"facts": facts, "seed": seed}  # These two can't be left out with None.
    _check_options(given)
    path = None if out is None else Path(out).expanduser()
    journal = None if model is None else Journal(Path(f"{path}.journal"))
    _check_replaceable(path, journal)
    chosen, notes = read_facts(
        os.fspath(facts), top=top, passwords=passwords, seed=seed, encoding=encoding
    )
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
        generated = swap_answers(chosen, Path(substitute).expanduser(), n, encoding)
    elif journal is None:
        generated = Generated(
            notes=["Templates wrote the passages. For varied prose, give --model."]
        )
        for fact in chosen:
            writer = f"mechprobe's model-written templates, seed {seed}"
            generated.add(template_task(fact, n or _PAPER_PASSAGES, seed), writer)
    else:
        asking = Asking(seed=seed, **_among(given, _ASKING))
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
    _report_shortfall(generated)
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

        return LocalModel(model, **_among(given, ("concurrency", *_LOCAL)))
    from mechprobe.generation.endpoint import Endpoint

    options = _among(given, ("concurrency", *_ENDPOINT))
    if isinstance(options.get("extra_body"), Mapping):
        options["extra_body"] = json.dumps(dict(options["extra_body"]))
    return Endpoint(given["base_url"], model, **options)


def _report_shortfall(generated: Generated) -> None:
    if not generated.tasks:
        raise MechprobeError(
            f"No fact got a passage for every label. {generated.drops} {generated.remedy}"
        )
    for line in generated.short[:_MOST_WARNINGS]:
        _log.warning("Short: %s.", line)
    if (more := len(generated.short) - _MOST_WARNINGS) > 0:
        _log.warning("So are %d more. %s", more, generated.remedy)
    elif generated.short:
        _log.warning("%s", generated.remedy)


def _check_options(given: dict[str, Any]) -> None:
    """Refuse an option that is of the wrong type, would be ignored, or is out of range."""
    for option, (types, wanted) in _TYPES.items():
        if option in given and not isinstance(given[option], types):
            raise MechprobeError(
                f"{option} can't be of the type {type(given[option]).__name__}. Give {wanted}."
            )
    by_model, by_endpoint = "model" in given, "base_url" in given
    rules = [
        (("n", "substitute", "model"), "facts_only" not in given, "can't go with --facts-only"),
        (("model",), "substitute" not in given, "can't go with --substitute"),
        (("model",), "out" in given, "needs --out, beside which its replies are kept"),
        (("base_url", *_ANY_MODEL, *_LOCAL), by_model, "needs --model"),
        (_ENDPOINT, by_endpoint, "needs --base-url"),
        (_LOCAL, not by_endpoint, "can't go with --base-url"),
    ]
    for options, allowed, reason in rules:
        if not allowed and (misplaced := list(_among(given, options))):
            raise MechprobeError(
                f"{_flag(misplaced[0])} {reason}. See `mechprobe generate --help`."
            )
    for option, least in _LEAST.items():
        if not isinstance(value := given.get(option, least), Integral) or value < least:
            raise MechprobeError(f"{_flag(option)} can't be {value!r}. Give {least} or more.")
    if not 0 < (timeout := given.get("timeout", 1)) < 10**6:
        raise MechprobeError(f"--timeout can't be {timeout!r}. Give a number of seconds.")


def _among(given: dict[str, Any], options: tuple[str, ...]) -> dict[str, Any]:
    """Those of these options that were given."""
    return {option: given[option] for option in options if option in given}


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")
