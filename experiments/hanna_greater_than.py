"""Hanna et al. (2023): the heads with which GPT-2 ends a year that is later than another."""

from pathlib import Path

import torch
from scripts import rows, run, save

import mechprobe as mp


def main(
    table: Path, /, model: str = "gpt2", pairs: int = 100, out: Path = Path("figures")
) -> None:
    """Patch each head at the last token, under their metric. `table` is their greater_than.csv."""
    loaded = mp.load_model(model)
    (task,) = mp.read_tasks(table, prompt="clean", corrupted="corrupted", bos=True)
    years = torch.tensor([int(year) for year in task.column("label")])
    endings = [loaded.tokenizer.encode(f"{n:02}", add_special_tokens=False)[-1] for n in range(100)]

    def later(logits: torch.Tensor, examples: torch.Tensor) -> torch.Tensor:
        signs = torch.where(torch.arange(100) > years[examples, None], 1, -1)
        return (logits.softmax(-1)[:, endings].cpu() * signs).sum(1)

    heads = mp.patch(loaded, task, "head_out", positions="last", metric=later, max_pairs=pairs)
    print(mp.summary_of(heads))
    numbers = rows(heads, "share", "share_low", "share_high", "p_value")
    save(out, __file__, numbers, mp.plot.heatmap(heads, measure="share"))


if __name__ == "__main__":
    run(main)
