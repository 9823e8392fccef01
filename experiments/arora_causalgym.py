"""Arora et al. (2024), CausalGym: does the direction that a probe reads move the answer?"""

import json
import random
import re
from pathlib import Path
from typing import Any

import pandas as pd
from scripts import run, save, short, swept
from summary import tiled

import mechprobe as mp

TASKS = ("agr_gender", "agr_sv_num_pp", "garden_npz_v-trans")
ALONG = ("probe", "mean", "learned", "random")
SHARES = [f"{name}_share" for name in ("whole", *ALONG)]


def expand(name: str, about: dict[str, Any], couples: int) -> tuple[mp.ProbeTask, list[str]]:
    """Twins that differ in the label's region; and the last tokens of it, the next and the prompt.

    Where that region has many fillers, each is in one group alone, so none is fitted and scored.
    """
    draw, (template,), own = random.Random(name), about["templates"], about["label"]
    regions = re.findall(r"{(.+?)}", template)
    fillers = {label: sorted(set(words)) for label, words in about["variables"][own].items()}
    kinds, following = min(map(len, fillers.values())), regions[regions.index(own) + 1]
    rows = []
    for number in range(couples):
        words = {each: draw.choice(about["variables"][each]) for each in regions if each != own}
        for label, answers in about["labels"].items():
            words[own] = fillers[label][number % kinds]
            prompt = re.sub(r"{(.+?)}", lambda at, words=words: words[at[1]], template)
            answer, group = answers[number % len(answers)], number % kinds if kinds > 1 else number
            rows.append((prompt, label, answer.strip(), str(group), words[own], words[following]))
    prompts, labels, answers, groups, *spans = map(list, zip(*rows, strict=True))
    named = dict(zip((own, following), spans, strict=True))
    columns = {"prompts": prompts, "labels": labels, "answers": answers, "groups": groups}
    # A prompt's first token has outsized activations, so the label's region must not be that.
    task = mp.ProbeTask(**columns, spans=named, name=name, bos=template.startswith(f"{{{own}}}"))
    between = [] if template.endswith(f"{{{following}}}") else [f"{following}:last"]
    return task, [f"{own}:last", *between, "last"]


def main(
    templates: Path,
    /,
    model: str = "EleutherAI/pythia-160m",
    tasks: tuple[str, ...] = TASKS,
    layers: str = "1,4,7,10",
    couples: int = 60,
    max_pairs: int = 40,
    out: Path = Path("figures"),
    runs: Path = Path("runs/figures"),
) -> None:
    """Swap each direction in the stream, and set its share against the probe's accuracy."""
    known, tables, figures = json.loads(templates.read_text()), [], []
    for name in tasks:
        task, positions = expand(name, known[name], couples)
        cells = ("resid_post", layers, positions)
        analyses = [mp.Probe(*cells), mp.Patch(*cells, along=ALONG, max_pairs=max_pairs)]
        probed, patched = swept(model, task, runs / "causalgym", analysis=analyses)
        found = patched[[f"{share}{end}" for share in SHARES for end in ("", "_low", "_high")]]
        table = found.assign(accuracy=probed.accuracy).to_dataframe().reset_index()
        tables.append(table.drop(columns=["site", "position", "role"]).assign(task=name))
        figures.append([mp.plot.directions(patched)])
    table = pd.concat(tables)
    ranks = table[["accuracy", *SHARES]].corr("spearman").probe_share
    caption = (
        f"{short(model)}. Over all {len(table)} cells, the share of the probe's direction has a "
        f"rank correlation of {ranks.accuracy:.2f} with the probe's accuracy, and of "
        f"{ranks.whole_share:.2f} with the whole cell's share."
    )
    print(caption)
    save(out, __file__, table, tiled(figures, "Three of CausalGym's tasks", caption))


if __name__ == "__main__":
    run(main)
