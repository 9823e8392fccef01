"""`mechprobe accuracy`: does the model give the answer that its prompt calls for?"""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from mechprobe.cli.flags import EditFlags, Editing, ModelFlags, Models
from mechprobe.cli.reading import Reading, ReadingFlags
from mechprobe.cli.running import read_chosen, typed_template, warn_of
from mechprobe.text import visible

if TYPE_CHECKING:
    from mechprobe.analyses.behaviour.scores import Scores

_HEADINGS = {
    "follows": "gives the answer",
    "true": "gives the true answer",
    "rival": "gives the rival",
    "beats_rival": "answer beats rival",
    "logit_diff": "logit difference",
}


def accuracy(
    tasks: tuple[str, ...],
    /,
    out: Path = Path("runs/accuracy"),
    task: tuple[str, ...] = (),
    closed_book: bool = False,
    max_new_tokens: int = 40,
    template: str | None = None,
    reading: ReadingFlags = Reading(),
    models: ModelFlags = Models(),
    editing: EditFlags = Editing(),
) -> None:
    """Score greedy replies: how often they give the answer, its rival, and the truth.

    Args:
        tasks: Task files with an answer column, or bundled names: passwords, binding or facts.
        out: Gets a folder per model and set of edits, with replies.csv and accuracy.csv.
        task: Only the tasks with these names.
        closed_book: Leave the evidence out, to see whether the model knew the fact.
        max_new_tokens: A reply also ends with its first line.
        template: For a question and evidence: the prompt, with {evidence} and then {question}.
    """
    chosen, template = read_chosen(tasks, task, reading), typed_template(template)

    from mechprobe.analyses.behaviour import accuracy as scoring
    from mechprobe.analyses.behaviour.scores import pooled, save_scores
    from mechprobe.analyses.study import Scope
    from mechprobe.edits.edit import as_edits
    from mechprobe.models.loading.load import load_checkpoint, open_checkpoint
    from mechprobe.prompts.encode import encode
    from mechprobe.sweeps.folders import check_writable
    from mechprobe.sweeps.runs import edits_name, file_name, key_of

    edit_sets, scope = editing.edit_sets(), Scope(drop_unmatched=reading.drop_unmatched)
    all_edits = [edit for edits in edit_sets for edit in edits]
    read = [scope.matched(each, all_edits) for each in chosen]
    warn_of(read)
    placement = (models.device, models.dtype, models.gpus, models.revision)
    checkpoints = [open_checkpoint(name, *placement) for name in models.model]
    for checkpoint in checkpoints:
        as_edits(all_edits, checkpoint.cfg)
        for each in read:
            scoring.check_scorable(
                encode(each, checkpoint.tokenizer, checkpoint.cfg, template),
                checkpoint.cfg,
                max_new_tokens,
            )
    check_writable(out)

    for checkpoint in checkpoints:
        loaded = load_checkpoint(checkpoint)
        for edits in edit_sets:
            scored = [
                scoring.accuracy(
                    loaded,
                    each,
                    edits,
                    closed_book=closed_book,
                    max_new_tokens=max_new_tokens,
                    template=template,
                    batch_size=models.batch_size,
                    progress=True,
                )
                for each in read
            ]
            described = [edit.describe() for edit in edits]
            inputs = [loaded.revision, str(loaded.cfg.dtype), template, max_new_tokens, closed_book]
            key = key_of({"inputs": [*inputs, described, [each.digest() for each in read]]})
            details = [edits_name(described), "closed book" * closed_book]
            name = read[0].name if len(read) == 1 else f"{len(read)} tasks"
            folder = out / file_name(key, name, loaded.name, *details)
            save_scores(scored, folder)
            _print_scores(", ".join(filter(None, [name, loaded.name, *details])), pooled(scored))
            print(f"Replies and scores: {folder}\n")
        del loaded


def _print_scores(title: str, scored: "Scores") -> None:
    def cell(row: dict[str, float], name: str) -> str:
        form = "z.2f" if name == "logit_diff" else ".0%"
        mean, low, high = (row[name + end] for end in ("", "_low", "_high"))
        if math.isnan(mean):
            return "-"
        return f"{mean:{form}}" + ("" if math.isnan(low) else f" ({low:{form}} to {high:{form}})")

    names = [name for name in _HEADINGS if not math.isnan(scored.overall.get(name, math.nan))]
    rows = [*scored.table.to_dict("index").items(), ("(all)", scored.overall)]
    lines = [["label", "examples", *map(_HEADINGS.get, names)]] + [
        [visible(label), str(row["examples"]), *(cell(row, name) for name in names)]
        for label, row in rows
        if label
    ]
    widths = [max(len(str(text)) for text in column) for column in zip(*lines, strict=True)]
    print(f"{visible(title)} (95% intervals)")
    for line in lines:
        print(
            "".join(f"  {text:<{width}}" for text, width in zip(line, widths, strict=True)).rstrip()
        )
    print(scored.hedging)
