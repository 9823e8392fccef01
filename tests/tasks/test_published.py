"""Files in the shapes that published data sets have."""

import pandas as pd
import pytest

import mechprobe as mp
from mechprobe.tasks import write_tasks
from tests.tasks.test_files import INPUTS
from tests.tasks.test_prompts import spanned
from tests.tasks.test_reading import read

IDS = {"prompt": "clean", "answer_ids": "correct_idx", "rival_ids": "incorrect_idx"}


def test_a_row_is_one_example_with_its_corrupted_prompt():
    table = pd.read_csv(path := INPUTS / "clean_corrupted.csv")
    (task,) = mp.read_tasks(path, prompt="clean", corrupted="corrupted", answer="clean_answer")
    both = task.with_corrupted_examples()
    assert (len(task), task.corrupted) == (len(table), list(table.corrupted))
    assert both.prompts == [*table.clean, *table.corrupted]
    assert both.answers == [[answer] for answer in table.clean_answer] * 2
    assert both.column("corrupted_answer") == list(table.corrupted_answer) * 2


def test_a_corrupted_prompts_span_is_the_words_in_its_place():
    task = mp.ProbeTask(
        prompts=["Oslo is in", "Then Ada gave Bo"],
        corrupted=["New York is in", "Then Bo gave Ada"],
        spans={"who": ["Oslo", "Ada"]},
    )
    assert spanned(task.with_corrupted_examples(), "who") == ["Oslo", "Ada", "New York", "Bo"]


def test_answers_may_be_token_ids():
    table = pd.read_csv(path := INPUTS / "token_id_answers.csv")
    (task,) = mp.read_tasks(path, **IDS)
    assert (task.answer_ids, task.rival_ids) == (list(table.correct_idx), list(table.incorrect_idx))
    (task,) = mp.read_tasks(pd.DataFrame({"prompt": ["a"], "ids": ["[4, 5]"]}), answer_ids="ids")
    assert (task.answers, task.answer_ids_of(0)) == (None, [4, 5])
    with pytest.raises(mp.MechprobeError, match=r"row 2: .* no token id"):
        mp.read_tasks(path, prompt="clean", answer_ids="clean")


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_pairs_ids_and_settings_read_back(tmp_path, suffix):
    task = mp.ProbeTask(
        prompts=["a", "b"],
        corrupted=[" c", "d"],
        answer_ids=[0, [1, 2]],
        rival_ids=[3, 4],
        bos=True,
        space=False,
    )
    write_tasks(task, path := tmp_path / f"a.{suffix}")
    assert mp.read_tasks(path) == [task]


def test_in_an_older_file_our_newer_columns_are_the_users(tmp_path):
    text = "prompt,corrupted,bos,format_version\na,b,true,2\n"
    (task,) = read(tmp_path, "a.csv", text)
    assert (task.corrupted, task.bos, task.column("bos")) == ([], False, ["true"])
    assert read(tmp_path, "a.csv", text, corrupted="corrupted")[0].corrupted == ["b"]


def test_a_metric_can_reach_any_column(tmp_path):
    (task,) = read(tmp_path, "a.csv", "prompt,label,year\na,07,1707\nb,52,\n")
    assert (task.column("label"), task.column("year")) == (["07", "52"], ["1707", None])
    with pytest.raises(mp.MechprobeError, match="'label', 'year'"):
        task.column("day")
