"""Time `capture` against Hugging Face's base model on the same ids.

python benchmarks/capture.py TASKS [--model M] [--examples 400] [--rounds 2] [--label upos]

Where examples share a prompt, as the words of a sentence do, Hugging Face runs it once.
"""

import tyro
from forward import Clock, bare, best_batch_size, halves, load_both, spread, token_count

import mechprobe as mp
from mechprobe.models import DEFAULT_MODEL


def main(
    tasks: str,
    /,
    model: str = DEFAULT_MODEL,
    examples: int = 400,
    rounds: int = 2,
    label: str | None = None,
) -> None:
    """Take turns on evenly spaced prompts of the first task. Each round runs them all."""
    whole, clock = mp.read_tasks(tasks, label=label)[0], Clock()
    firsts = sorted({text: i for i, text in enumerate(whole.passages)}.values())
    prompts = spread(whole.select(firsts), examples)
    chosen = set(prompts.passages)
    task = whole.select([i for i, text in enumerate(whole.passages) if text in chosen])
    ours, theirs = load_both(model)
    size, (shorter, longer) = best_batch_size(ours, theirs, prompts), halves(ours, prompts)
    mp.capture(ours, task.select([0, 1]))
    for _ in range(rounds):
        # Capture gets the task whole, as from a user: in parts it would share fewer beginnings.
        bare(ours, theirs, shorter, clock, size)
        with clock.timing("capture"):
            mp.capture(ours, task)
        bare(ours, theirs, longer, clock, size)
    tokens, kind = token_count(ours, prompts), type(ours.hooked).__name__
    print(f"{model} on {kind}: {len(task)} examples, {len(prompts)} prompts, {tokens} tokens")
    print(f"Hugging Face's best batch size: {size}")
    for name, taken in clock.items():
        print(f"{name}: {taken / rounds:.1f} s, {rounds * tokens / taken:.0f} tokens/s")
    print(f"capture takes {clock['capture'] / clock['Hugging Face']:.2f} times as long")


if __name__ == "__main__":
    tyro.cli(main)
