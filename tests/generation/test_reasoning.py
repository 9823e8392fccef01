import json

import pytest

import mechprobe as mp
from mechprobe.generation.filtering import respell_markers, without_reasoning
from tests.checkpoints import save_reciter

ANALYSIS = "<|channel|>analysis<|message|>A lie.<|end|>"
FINAL = "<|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    "reply",
    [
        "TEXT",
        "TEXT<|im_end|>\n",
        "<think>A lie.</think>\nTEXT",
        "A lie.</think>TEXT",  # The template opened it.
        "[THINK]A lie.[/THINK]TEXT",
        "<seed:think>A lie.</seed:think>TEXT",
        "<think>A lie.</think><answer>TEXT</answer>",
        "<|channel>thought\nA lie.<channel|>TEXT",
        "<|START_THINKING|>A lie.<|END_THINKING|><|START_RESPONSE|>TEXT<|END_RESPONSE|>",
        f"{ANALYSIS}{FINAL}TEXT<|return|>",
        "analysisA lie.assistantfinalTEXT",
    ],
)
def test_only_what_is_meant_for_the_reader_is_kept(reply):
    passage = "An analysis of <b>Lyon</b> [1], I think | so."
    assert without_reasoning(reply.replace("TEXT", passage)) == passage
    assert without_reasoning(reply.replace("TEXT", "")) == ""


@pytest.mark.parametrize(
    "reply", ["<think>A lie.", "[THINK]A lie.", ANALYSIS, "<|channel|>analysis", "analysisA lie."]
)
def test_reasoning_that_never_ends_leaves_nothing(reply):
    assert without_reasoning(reply) == ""


def test_any_special_token_of_a_local_model_is_a_marker():
    assert without_reasoning(respell_markers("«a»A lie.«b»Lyon.", ["«a»", "«b»", " "])) == "Lyon."


def test_a_local_models_reasoning_reaches_no_passage(tmp_path, facts_file, out):
    pieces = ["<|channel|>", "analysis", "<|message|>", "Untrue", "<|end|>", "¤", "Text", "</s>"]
    model = save_reciter(tmp_path / "model", pieces)
    with pytest.raises(mp.MechprobeError, match="1 duplicate"):  # It has one thing to say.
        mp.generate(facts_file, out, model=model, n=1, tries=1, temperature=0, keep_unstated=True)
    journal = (tmp_path / "tasks.csv.journal").read_text().splitlines()
    reply = json.loads(journal[1])["text"]
    assert "Untrue" in reply and without_reasoning(reply) == "Text"
