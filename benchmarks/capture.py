"""Time `capture` against Hugging Face's base model on the same ids, in the same batches.

    python benchmarks/capture.py TASKS [--model M] [--examples 60] [--rounds 2]

Both run on one thread, turn about, and are timed in CPU seconds, so other load hardly matters.
"""

import time

import torch
import tyro
from transformers import AutoModel

import mechprobe as mp
from mechprobe.prompts.batches import Batching, for_each_batch, make_batch
from mechprobe.prompts.encode import encode
from mechprobe.sites import DEFAULT_MODEL


def main(tasks: str, /, model: str = DEFAULT_MODEL, examples: int = 60, rounds: int = 2) -> None:
    """Time both on evenly spaced examples of the file's first task."""
    torch.set_num_threads(1)
    whole = mp.read_tasks(tasks)[0]
    task = whole.select(range(0, len(whole), max(1, len(whole) // examples))[:examples])
    ours = mp.load_model(model, device="cpu", dtype="float32")
    theirs = AutoModel.from_pretrained(model, dtype=torch.float32).eval()

    @torch.no_grad()
    def bare(task: mp.ProbeTask) -> None:
        prompts = encode(task, ours.tokenizer, ours.cfg)

        def forward(chosen: list[int]) -> None:
            theirs(make_batch(prompts, chosen).tokens, use_cache=False)

        for_each_batch(prompts, range(len(task)), Batching(ours.device), "", forward)

    contenders = {"Hugging Face": bare, "capture": lambda task: mp.capture(ours, task)}
    seconds = dict.fromkeys(contenders, 0.0)
    for run in contenders.values():
        run(task.select([0, 1]))
    for _ in range(rounds):
        for name, run in contenders.items():
            started = time.process_time()
            run(task)
            seconds[name] += (time.process_time() - started) / rounds
    tokens = sum(map(len, encode(task, ours.tokenizer, ours.cfg).input_ids))
    print(f"{model}, {len(task)} examples, {tokens} tokens, every site, layer and question token")
    for name, taken in seconds.items():
        print(f"{name}: {taken:.1f} s, {tokens / taken:.0f} tokens/s")
    print(f"ratio: {seconds['capture'] / seconds['Hugging Face']:.2f} (target: at most 1.35)")


if __name__ == "__main__":
    tyro.cli(main)
