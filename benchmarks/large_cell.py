"""Time the estimator on one cell of many examples, at LLaMA 2 7B's width.

python -m benchmarks.large_cell [--examples 4000] [--width 4096]
"""

import time

import numpy as np
import torch
import tyro

import mechprobe as mp
from benchmarks.designs import design


def main(examples: int = 4000, width: int = 4096) -> None:
    torch.set_num_threads(1)
    case = design([examples // 4] * 4, d=width)
    x = case.draw(np.random.default_rng(0), 1, 2)
    mp.v_information(x[::20, :, :8], case.labels[::20])
    started = time.process_time()
    bits = mp.v_information(x, case.labels).bits.item()
    print(f"{time.process_time() - started:.1f} s, {bits:.2f} of {case.true_bits(2):.2f} bits")


if __name__ == "__main__":
    tyro.cli(main)
