"""Meng et al. (2022) and Geva et al. (2023): where a fact is recalled, and by which route."""

import random
from pathlib import Path

import pandas as pd
from scripts import rows, run, save
from summary import tiled

import mechprobe as mp

MEASURES = ("log_prob", "low", "high", "p_value")


def main(
    known: Path,
    /,
    model: str = "gpt2-medium",
    facts: int = 1209,
    layers: str | None = None,
    draws: int = 10,
    window: int = 5,
    out: Path = Path("figures"),
) -> None:
    """Trace and knock out those of a sample of facts that the model completes rightly."""
    (task,) = mp.read_tasks(known, prompt="prompt", spans=["subject"], answer="attribute", bos=True)
    task = task.select(sorted(random.Random(0).sample(range(len(task)), min(facts, len(task)))))
    # The relation is the words between the subject and the prompt's last word.
    subjects = task.locate("subject")
    between = [(s.stop + 1, p.rfind(" ")) for p, s in zip(task.prompts, subjects, strict=True)]
    task = task.with_spans({"subject": subjects, "relation": between}, drop_unmatched=True)
    loaded = mp.load_model(model)
    task = task.select(mp.accuracy(loaded, task, max_new_tokens=1).replies.follows.eq(1).tolist())

    tracing = {"noise": "subject", "draws": draws, "positions": ["subject:last", "last"]}
    analyses = [
        mp.Patch("resid_post", layers, **tracing),
        mp.Patch(["mlp_out", "attn_out"], layers, window=window, **tracing),
        mp.KnockoutMap(sources=["subject", "relation", "last"], window=window),
    ]
    results = [analysis(loaded, task, progress=True) for analysis in analyses]
    stream, parts, blocked = map(mp.plot.curves, results)
    caption = f"{len(task)} facts of known_1000.json that {model} completes rightly."
    figure = tiled([[stream, blocked], [parts]], "Recalling a fact", caption)
    save(out, __file__, pd.concat(rows(result, *MEASURES) for result in results), figure)


if __name__ == "__main__":
    run(main)
