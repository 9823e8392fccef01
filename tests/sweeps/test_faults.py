import errno
import multiprocessing
import shutil
import signal
from pathlib import Path

import h5py
import pytest

import mechprobe as mp
from tests.sweeps.helpers import (
    SMALL,
    SMALL_OPTIONS,
    assert_same_runs,
    command_in_child,
    stored,
)


@pytest.fixture(scope="module")
def processes():
    """Children that are forked from one server, which imports the libraries once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mechprobe.sweeps.sweep"])
    return context


@pytest.fixture
def command(llama_folder, tasks_file, tmp_path):
    return ["probe", tasks_file, "--model", llama_folder, "--out", tmp_path, *SMALL_OPTIONS]


@pytest.fixture
def resume(llama_folder, tasks_file, tmp_path):
    return lambda: [r.status for r in mp.sweep(llama_folder, tasks_file, tmp_path, **SMALL).runs]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_signal_in_the_middle_of_a_write_loses_only_that_run(
    processes, command, resume, serial, tmp_path, number, status
):
    child = processes.Process(target=command_in_child, args=(command, number))
    child.start()
    child.join()
    assert child.exitcode == status
    assert list(stored(tmp_path)) == [p.name for p in tmp_path.glob("[!.]*")]
    assert bool(list(tmp_path.glob(".*"))) == (number == signal.SIGKILL)
    assert resume() == ["reused", "new", "new", "new"]
    assert_same_runs(tmp_path, serial.out)


@pytest.mark.slow
def test_two_processes_that_write_the_same_runs_at_once(processes, command, serial, tmp_path):
    barrier = processes.Barrier(2)
    shared = {"target": command_in_child, "args": (command, None, barrier)}
    children = [processes.Process(**shared) for _ in range(2)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0]
    assert_same_runs(tmp_path, serial.out)
    assert (tmp_path / "report.html").read_text().rstrip().endswith("</html>")


@pytest.mark.slow
def test_a_full_disk_stops_the_sweep_and_keeps_what_is_done(resume, serial, tmp_path, monkeypatch):
    write_bytes = Path.write_bytes

    def fill(path, content):
        if "door-2" in str(path):
            write_bytes(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        write_bytes(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill)
        with pytest.raises(mp.MechprobeError, match=r"door-2.*No space left.*same command"):
            resume()
    assert len(list(tmp_path.iterdir())) == 2
    assert resume() == ["reused", "reused", "new", "new"]
    assert_same_runs(tmp_path, serial.out)


@pytest.mark.slow
def test_damaged_results_are_done_again(resume, serial, tmp_path, caplog):
    shutil.copytree(serial.out, tmp_path, dirs_exist_ok=True)
    cut, flipped, swapped, sound = (tmp_path / r.folder.name / "result.nc" for r in serial.runs)
    cut.write_bytes(cut.read_bytes()[:5000])
    with h5py.File(flipped) as file:
        offset = file["bits"].id.get_chunk_info(0).byte_offset
    content = bytearray(flipped.read_bytes())
    content[offset + 5] ^= 1
    flipped.write_bytes(content)
    shutil.copy(sound, swapped)
    notes = cut.with_name("notes.txt")
    notes.write_text("mine")

    assert resume() == ["new", "new", "new", "reused"]
    assert f"{cut} is damaged" in caplog.text
    assert notes.read_text() == "mine"
    notes.unlink()
    assert_same_runs(tmp_path, serial.out)


def test_an_unwritable_folder_is_found_before_loading(llama_folder, task, tmp_path, calls):
    (tmp_path / "file").touch()
    with pytest.raises(mp.MechprobeError, match="Can't write in"):
        mp.sweep(llama_folder, task, tmp_path / "file" / "out")
    assert calls["load_checkpoint"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cells.csv", "heatmap.png"])
@pytest.mark.parametrize("damage", ["cut", "emptied", "changed"])
def test_a_damaged_table_or_figure_is_redrawn(llama, task, tmp_path, name, damage):
    (run,) = mp.sweep(llama, task, tmp_path, **SMALL).runs
    whole = (run.folder / name).read_bytes()
    half = len(whole) // 2
    forms = {
        "cut": whole[:half],
        "emptied": b"",
        "changed": whole[:half] + b"?!" + whole[half + 2 :],
    }
    (run.folder / name).write_bytes(forms[damage])
    assert mp.sweep(llama, task, tmp_path, **SMALL).runs[0].status == "reused"
    assert (run.folder / name).read_bytes() == whole
