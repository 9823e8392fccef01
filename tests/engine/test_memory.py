import pytest
import torch

import mechprobe as mp
from mechprobe.engine import memory
from mechprobe.probes.calibrated import inference
from tests import oracle

ERRORS = [
    torch.OutOfMemoryError(),
    RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB, max allowed: 18.1 GB)."),
]


@pytest.mark.parametrize("error", ERRORS, ids=["cuda", "mps"])
def test_running_out_of_memory_means_smaller_work_or_a_remedy(
    llama, reference, task, monkeypatch, error
):
    run = type(llama).run

    def failing(self, inputs, *args, **options):
        if len(inputs) > 2:
            raise error
        return run(self, inputs, *args, **options)

    monkeypatch.setattr(type(llama), "run", failing)
    oracle.assert_matches(mp.capture(llama, task), reference)
    with pytest.raises(mp.MechprobeError, match=r"too little memory to train.*Lower batch_size"):
        mp.fit_adapter(llama, task, layer=0, steps=1)


def test_another_runtime_error_is_not_taken_for_it(llama, task):
    hook = mp.Hook("hook_embed", lambda x, hook: x @ torch.zeros(1, 1))
    with pytest.raises(RuntimeError, match="shapes"):
        mp.capture(llama, task, edits=hook)


@pytest.mark.parametrize("error", ERRORS, ids=["cuda", "mps"])
def test_probing_goes_on_with_fewer_cells_at_a_time(monkeypatch, error):
    x, y = torch.randn(20, 4, 3, generator=torch.Generator().manual_seed(0)), [0, 1] * 10
    x[::2] += 3
    expected, score, most = mp.v_information(x, y).bits, inference.score, 1

    def failing(*arguments):
        if len(arguments[-1]) > most:
            raise error
        return score(*arguments)

    monkeypatch.setattr(inference, "score", failing)
    torch.testing.assert_close(mp.v_information(x, y).bits, expected)
    most = 0
    with pytest.raises(mp.MechprobeError, match="Probing one cell takes"):
        mp.v_information(x, y)


def test_patching_obeys_the_batch_size_and_else_the_cards_free_memory(llama, doors, monkeypatch):
    run, sizes = type(llama).run, []

    def counting(self, inputs, *args, **options):
        sizes.extend([len(inputs)] if inputs.is_floating_point() else [])
        return run(self, inputs, *args, **options)

    def largest(**runtime):
        sizes.clear()
        mp.patch(llama, doors, "head_out", None, "last", method="exact", max_pairs=4, **runtime)
        return max(sizes)

    monkeypatch.setattr(type(llama), "run", counting)
    assert largest(memory_gb=1e-4) < largest(memory_gb=1e-4, batch_size=10) == 10
    monkeypatch.setattr(memory, "homes", lambda model: [torch.device("cuda", n) for n in (0, 1)])
    monkeypatch.setattr(memory, "free_bytes", lambda card: 10**9)
    assert largest(memory_gb=1e-4) == 4 * 12
    monkeypatch.setattr(memory, "free_bytes", lambda card: 10**5 if card.index else 10**9)
    assert largest() < 10
