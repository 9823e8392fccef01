import subprocess
import sys

import pytest

CODE = "import sys; from mechprobe.cli import main; print(main(), 'torch' in sys.modules)"


@pytest.mark.slow
@pytest.mark.parametrize("mistake", [["--shard", "5/4"], ["--layers", "2-1"], ["--task", "door"]])
def test_a_mistake_is_refused_without_waiting_for_torch(mistake, tmp_path):
    command = [sys.executable, "-c", CODE, "probe", "passwords", "--out", tmp_path, *mistake]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["2", "False"]
    assert mistake[1] in done.stderr
