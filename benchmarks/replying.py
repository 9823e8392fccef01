"""Time `reply` against Hugging Face's batched `generate`, greedy, on the same ids.

python benchmarks/replying.py TASKS [--model M] [--examples 32] [--max-new-tokens 48]
"""

import torch
import tyro
from forward import Clock, input_ids, spread
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

import mechprobe as mp
from mechprobe.models import DEFAULT_MODEL


def main(
    tasks: str, /, model: str = DEFAULT_MODEL, examples: int = 32, max_new_tokens: int = 48
) -> None:
    """Hugging Face gets evenly spaced examples of the first task, padded, as one batch."""
    torch.set_num_threads(1)
    task, clock = spread(mp.read_tasks(tasks)[0], examples), Clock()
    ours = mp.load_model(model, device="cpu", dtype="float32")
    theirs = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    rows, stops = [torch.tensor(ids) for ids in input_ids(ours, task)], sorted(ours.stop_ids)

    def generate(rows: list[torch.Tensor], most: int) -> list[list[int]]:
        tokens, mask = (
            pad_sequence(each, batch_first=True, padding_side="left")
            for each in (rows, list(map(torch.ones_like, rows)))
        )
        options = {"do_sample": False, "eos_token_id": stops, "pad_token_id": stops[0]}
        whole = theirs.generate(tokens, attention_mask=mask, max_new_tokens=most, **options)
        return [[t for t in ids if t not in stops] for ids in whole[:, tokens.shape[1] :].tolist()]

    generate(rows[:1], 2), mp.reply(ours, task.select([0]), 2)
    with clock.timing("Hugging Face"):
        expected = generate(rows, max_new_tokens)
    with clock.timing("reply"):
        found = mp.reply(ours, task, max_new_tokens).reply_ids
    same = sum(list(own) == other for own, other in zip(found, expected, strict=True))
    print(f"{model} on {type(ours.hooked).__name__}: {len(task)} examples")
    print(f"{sum(map(len, rows))} tokens read, {sum(map(len, found))} written")
    print(f"{same} of the replies are the same")
    print(", ".join(f"{name}: {taken:.1f} s" for name, taken in clock.items()))
    print(f"reply takes {clock['reply'] / clock['Hugging Face']:.2f} times as long")


if __name__ == "__main__":
    tyro.cli(main)
