"""Stored files know tasks and edits by these hashes and descriptions. Never regenerate the JSON."""

import json
from pathlib import Path

import mechprobe as mp

RELEASED = json.loads((Path(__file__).parent / "f8e7405.json").read_text(encoding="utf-8"))


def test_task_digests_and_example_hashes_are_unchanged():
    tasks = [mp.read_tasks(name)[0] for name in ("passwords", "binding", "facts")]
    tasks += [
        mp.ProbeTask("Où?", [" à Paris\n", "à Lyon"], [1, 2]),
        mp.tasks.with_irrelevant(tasks[2], 1),
        mp.tasks.TokenTask([[0, 1], [1, 0]], [2, 3], ["a", "b"], ["i", "j"], ["other"] * 2),
    ]
    found = {task.name: [task.digest(), task.example_digests()[:2]] for task in tasks}
    assert found == RELEASED["digests"]


def test_edits_describe_themselves_as_stored_results_do():
    made = [
        mp.Skip("mlp_out", "1-2"),
        mp.Skip("attn_out", 0, heads=[1], positions="last", replace="mean"),
        mp.Skip("attn_out", positions=[0, -1]),
        mp.Erase(layers=3, positions="question", onward=True),
        mp.Gap({"a": 0, "b": 3}),
        mp.Hook("blocks.0.hook_resid_post", print, positions="2-3"),
    ]
    assert json.loads(json.dumps([edit.describe() for edit in made])) == RELEASED["edits"]
