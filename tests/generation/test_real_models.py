import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

import mechprobe as mp
from mechprobe.models import DEFAULT_MODEL
from mechprobe.models.chat import ChatModel, _Sampler
from tests.checkpoints import save_checkpoint

PROMPTS = ["What is the colour of the door?", "red", "The note says that the door was green."]
SHORT = ("--n", 1, "--prompt", "Rewrite this sentence: {claim}")


def test_a_batch_at_temperature_0_is_hugging_faces_greedy_reply(llama_folder):
    reference = AutoModelForCausalLM.from_pretrained(llama_folder)
    tokenizer, expected = AutoTokenizer.from_pretrained(llama_folder), []
    for prompt in PROMPTS:
        inputs = tokenizer.apply_chat_template([{"role": "user", "content": prompt}])
        ids = torch.tensor([inputs["input_ids"]])
        reply = reference.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
        expected.append((tokenizer.decode(reply[reply != 2]), bool(reply[-1] == 2)))
    assert ChatModel(str(llama_folder), "cpu").reply(PROMPTS, [0, 1, 2], 0, 8) == expected


def test_a_reply_depends_on_its_seed_and_not_on_its_batch(llama_folder):
    model = ChatModel(str(llama_folder), "cpu")
    together = model.reply(PROMPTS, [1, 2, 3], 1.0, 8)
    assert together == [model.reply([p], [seed], 1.0, 8)[0] for seed, p in enumerate(PROMPTS, 1)]
    assert together != model.reply(PROMPTS, [4, 5, 6], 1.0, 8)


def test_draws_follow_the_softmax_at_the_temperature():
    logits = torch.tensor([2.0, 1.0, -1.0])
    draws = _Sampler(range(4000), 2.0)(None, logits.expand(4000, 3)).argmax(dim=1)
    torch.testing.assert_close(draws.bincount() / 4000, (logits / 2).softmax(0), atol=0.03, rtol=0)


def test_a_model_that_cannot_write_is_refused(generate, llama_folder, tmp_path, capsys):
    assert generate("--model", save_checkpoint(tmp_path / "base", chat=False)) == 2
    assert "no chat template" in capsys.readouterr().err
    assert generate("--model", llama_folder, "--max-tokens", 2000) == 2
    assert "Lower --max-tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("step", "remedy", "wrong"),
    [("to", "--dtype bfloat16", "--concurrency"), ("generate", "Lower --concurrency", "--device")],
)
def test_running_out_of_memory_is_blamed_on_what_did_not_fit(
    generate, llama_folder, monkeypatch, capsys, step, remedy, wrong
):
    def full(*arguments, **options):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(LlamaForCausalLM, step, full)
    assert generate("--model", llama_folder, "--max-tokens", 5) == 2
    said = capsys.readouterr().err
    assert remedy in said and wrong not in said


def test_a_local_model_is_told_the_fixed_date(tmp_path, monkeypatch):
    folder, seen = save_checkpoint(tmp_path), []
    (folder / "chat_template.jinja").write_text(
        "{{ strftime_now('%F') }} {{ messages[0].content }}"
    )
    monkeypatch.setattr(
        LlamaForCausalLM, "generate", lambda _, input_ids, **o: seen.append(input_ids) or input_ids
    )
    ChatModel(str(folder), "cpu").reply(["red"], [0], 0, 1)
    assert AutoTokenizer.from_pretrained(folder).decode(seen[0][0]).strip() == "2024-07-26 red"


@pytest.mark.slow
def test_a_local_model_writes_passages_and_resumes_without_its_weights(
    generate, out, writers, monkeypatch
):
    options = ("--model", DEFAULT_MODEL, "--device", "cpu", "--temperature", 0, *SHORT)
    options += ("--max-tokens", 20)
    assert generate(*options) == 0
    (task,) = mp.read_tasks(out)
    assert "Paris" in task.evidence[0] and "Lyon" in task.evidence[1]
    assert re.fullmatch(f"{DEFAULT_MODEL}@[0-9a-f]{{40}}, local, temperature 0", writers()[0])
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", None)
    assert generate(*options) == 0 and mp.read_tasks(out) == [task]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_UPDATE_CHECK", "1")
    for package in ("openai", "fastapi", "uvicorn"):
        pytest.importorskip(package)
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", DEFAULT_MODEL]
    command += ["--host", "127.0.0.1", "--port", "0", "--device", "cpu", "--dtype", "float32"]
    log = tmp_path / "server.log"
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            deadline = time.monotonic() + 600
            while not (address := re.search(r"running on (http://[\d.:]+) ", log.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield f"{address[1]}/v1"
        finally:
            process.kill()


@pytest.mark.slow
def test_transformers_serve_writes_passages_and_reports_a_cut_off(generate, server, out, writers):
    options = ("--base-url", server, "--model", DEFAULT_MODEL, *SHORT)
    assert generate(*options, "--max-tokens", 2, "--tries", 1) == 2
    records = map(json.loads, Path(f"{out}.journal").read_text().splitlines()[1:])
    assert [record["ending"] for record in records] == ["cut off"] * 2
    assert generate(*options, "--max-tokens", 20) == 0
    (task,) = mp.read_tasks(out)
    assert "Paris" in task.evidence[0] and "Lyon" in task.evidence[1]
    assert writers()[0].startswith(DEFAULT_MODEL) and "127.0.0.1" not in writers()[0]
