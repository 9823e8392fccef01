"""What a patched run costs beside its arithmetic, and how many rows fill a batch at 7B.

python benchmarks/patched_layers.py

The first is the CPU time of the reruns, for each call to a layer of a random LLaMA of 32 layers and
width 32. The second is worked out from LLaMA 2 7B's shape, for a card of 80 GB.
"""

import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch

import mechprobe as mp
from mechprobe.analyses.patching.patcher import BATCH
from mechprobe.analyses.patching.reruns import Reruns, batch_rows
from mechprobe.engine.batches import Batching
from mechprobe.models.model import Model

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.checkpoints import save_checkpoint
from tests.devices.agreement import doors


def milliseconds_a_layer(model: Model) -> float:
    exact, taken, calls = Reruns.exact, [], []

    def timed(reruns: Reruns, *arguments: torch.Tensor) -> torch.Tensor:
        with patch.object(Model, "run", counted):
            started = time.process_time()
            changes = exact(reruns, *arguments)
            taken.append(time.process_time() - started)
        return changes

    def counted(*arguments: object, run=Model.run, **options: object) -> torch.Tensor:
        calls.append(1)
        return run(*arguments, **options)

    with patch.object(Reruns, "exact", timed):
        mp.patch(model, doors(), "attn_out", positions="last", method="exact", max_pairs=2)
    return 1e3 * sum(taken) / len(calls)


@torch.no_grad()
def milliseconds_in_one_call(model: Model) -> float:
    started = time.process_time()
    model.run(torch.ones(32, 1, dtype=torch.long))
    return 1e3 * (time.process_time() - started) / model.cfg.n_layers


def rows_at_7b(free: float, layers_held: int, size: int | None = None) -> int:
    """Prompts of 216 tokens, of which the last 18 run again, as in the authors' passwords."""
    shape = {"n_heads": 32, "d_head": 128, "d_model": 4096, "d_mlp": 11008}
    cfg, rows = SimpleNamespace(dtype=torch.bfloat16, **shape), torch.ones(10_000, dtype=torch.long)
    batching, memory = Batching(torch.device("cuda"), size), BATCH * free / layers_held
    return batch_rows(cfg, batching, memory, 216 * rows, 18 * rows, rows.float())


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        tiny = mp.load_model(save_checkpoint(Path(folder), num_hidden_layers=32), device="cpu")
    best = min(milliseconds_a_layer(tiny) for _ in range(5))
    alone = min(milliseconds_in_one_call(tiny) for _ in range(5))
    print(f"{type(tiny.hooked).__name__}: {best:.1f} ms for each layer of a patched run.")
    print(
        f"In a whole pass a layer takes {alone:.1f} ms, so our own time is {best - alone:.1f} ms."
    )
    free = 80e9 - 13.5e9
    print(f"Rows at 7B: {rows_at_7b(free, 1)}, and {rows_at_7b(free, 32)} for a gradient.")
    print(f"With batch_size=512: {rows_at_7b(free, 1, 512)} and {rows_at_7b(free, 32, 512)}.")
