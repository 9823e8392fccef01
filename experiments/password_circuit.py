"""By which heads and edges is a password taken from the evidence? Do they carry false facts?"""

import itertools
import json
from pathlib import Path

import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from scripts import run, save, short, swept
from summary import new_figure, tiled

import mechprobe as mp

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
TOP_HEADS = 10


def task_of(name: str, rows: list[tuple[str, str, str, str]]) -> mp.ProbeTask:
    """Each row is a passage up to its answer, a cue, the answer, and what corrupts it."""
    starts, cues, answers, rivals = zip(*rows, strict=True)
    clean, corrupted = (
        [f"{start}{word}. {cue}" for start, word, cue in zip(starts, words, cues, strict=True)]
        for words in (answers, rivals)
    )
    columns = {"answers": answers, "rivals": rivals, "groups": starts}
    return mp.ProbeTask(prompts=clean, corrupted=corrupted, name=name, space=True, **columns)


def passwords() -> mp.ProbeTask:
    """The bundled passages that speak of a password before they give it, with three characters."""
    (task,) = mp.read_tasks("passwords")
    starts = [
        text.partition(label)[0] for text, label in zip(task.evidence, task.labels, strict=True)
    ]
    starts = [start for start in dict.fromkeys(starts) if "password" in start]
    both = itertools.cycle(itertools.permutations(sorted({label[:3] for label in task.labels}), 2))
    return task_of("passwords", [(start, "The password is", *next(both)) for start in starts])


def false_facts(file: Path, model: str, runs: Path, count: int) -> mp.ProbeTask:
    """Short passages, of which the corrupted one is true, on facts that the model knows."""
    rows = {}
    for fact in (entry["fact"] for entry in json.loads(file.read_text("utf-8"))):
        false, true, query = fact["object"], fact["fact_parent"]["object"], fact["query"]
        start, found, _ = fact["fact_paragraph"].partition(false)
        if found and fact["subject"] in start and true not in start + query and len(start) < 80:
            rows.setdefault(fact["subject"], (start, query, false, true))
    some = list(rows.values())[:: max(1, len(rows) // (2 * count))]
    _, queries, answers, rivals = zip(*some, strict=True)
    unread = mp.ProbeTask(prompts=queries, answers=answers, rivals=rivals, space=True)
    (memory,) = swept(model, [unread], runs, analysis="lens", layers=0)
    return task_of("false facts", list(itertools.compress(some, memory.total < 0))[:count])


def by_head(found: xr.Dataset) -> pd.Series:
    """The attribution of all the edges that leave each head, the largest first."""
    sent = found.attribution.to_series().groupby(lambda edge: edge.partition("->")[0]).sum()
    return sent.filter(regex="^a").sort_values(ascending=False)


def scatter(heads: pd.DataFrame, model: str) -> Figure:
    caption = f"A point for each head. The correlation is {heads.corr().iloc[0, 1]:.2f}."
    figure = new_figure(5.5, 5, f"{short(model)}: each head's share of the effect", caption)
    panel = figure.subplots()
    panel.scatter(*heads.values.T, 12, "#0072b2", alpha=0.6, lw=0)
    panel.axline((0, 0), slope=1, color="#999999", lw=0.7, zorder=0)
    for name in heads.abs().max(axis=1).nlargest(8).index:
        panel.annotate(name, heads.loc[name], (3, 3), textcoords="offset points", fontsize=7)
    panel.set(xlabel="Passwords", ylabel="False facts")
    return figure


def main(
    fakepedia: Path,
    /,
    model: tuple[str, ...] = MODELS,
    facts: int = 24,
    sizes: tuple[int, ...] = (50, 200, 1000, 5000),
    method: str = "eap-ig",
    out: Path = Path("figures"),
    runs: Path = Path("runs/figures"),
) -> None:
    """Find each task's circuits. Then cut its top heads, and score each task's held-out pairs."""
    runs, tables, figures = runs / "password-circuit", [], []
    for name in model:
        tasks = [passwords(), false_facts(fakepedia, name, runs, facts)]
        options = {"analysis": "circuit", "test_edges": False}
        found = swept(name, tasks, runs, sizes=sizes, method=method, **options)
        heads = pd.DataFrame({result.task: by_head(result) for result in found})
        held = [task.select(own.pair.values) for task, own in zip(tasks, found, strict=True)]
        results = [(f"of {result.task}", result) for result in found]
        for source in heads:
            top = tuple(f"{head}->" for head in heads[source].nlargest(TOP_HEADS).index)
            rest = [edge for edge in found[0].edge.values if not edge.startswith(top)]
            cut = swept(name, held, runs, edges=rest, **options)
            results += [(f"without the top heads of {source}", result) for result in cut]
        for circuit, result in results:
            table = result[["faithfulness", "low", "high"]].to_dataframe().reset_index()
            tables.append(table.assign(model=short(name), task=result.task, circuit=circuit))
        print(
            short(name), heads.loc[heads.rank(ascending=False).min(axis=1) <= TOP_HEADS], sep="\n"
        )
        figures.append([mp.plot.circuit(found[0], min(sizes)), scatter(heads, name)])
    caption = (
        "Left: the password's strongest edges. Right: heads, by the attribution of their edges."
    )
    save(out, __file__, pd.concat(tables), tiled(figures, "From evidence to answer", caption))


if __name__ == "__main__":
    run(main)
