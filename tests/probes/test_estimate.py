import numpy as np
import pytest
import torch

import mechprobe as mp
from benchmarks.designs import design
from mechprobe.probes import features as module
from mechprobe.probes.protocols import PROTOCOLS

CASE = design([10] * 3, d=8)
X = CASE.draw(np.random.default_rng(0), 6, signal=3).reshape(30, 2, 3, 8)
Y = CASE.labels


def assert_same(a, b, atol=0.0):
    for name in ("bits", "low", "high", "accuracy", "p_value", "pointwise"):
        np.testing.assert_allclose(getattr(a, name), getattr(b, name), atol=atol, err_msg=name)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_measure_is_shaped_like_the_cells(protocol):
    estimate = mp.v_information(X, Y, protocol)
    assert {values.shape for values in estimate.measures().values()} == {(2, 3)}
    assert estimate.pointwise.shape == (30, 2, 3)
    np.testing.assert_allclose(estimate.pointwise.nanmean(0), estimate.bits, atol=1e-6)
    assert ((estimate.low < estimate.bits) & (estimate.bits < estimate.high)).all()
    alone = mp.v_information(X[:, 1, 2], Y, protocol)
    assert alone.bits.shape == ()
    assert alone.bits.item() == pytest.approx(estimate.bits[1, 2].item(), abs=1e-5)


@pytest.mark.parametrize("protocol", ["calibrated", "paper"])
def test_cells_are_read_a_few_at_a_time_with_the_same_result(protocol, monkeypatch, tmp_path):
    whole = mp.v_information(X, Y, protocol)
    np.save(tmp_path / "x.npy", X)
    sizes, read = [], module.read_cells

    def watched(*arguments):
        sizes.append(len(chunk := read(*arguments)))
        return chunk

    monkeypatch.setattr(module, "read_cells", watched)
    monkeypatch.setattr(module, "_CPU_CHUNK_BYTES", 1)
    on_disk = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert_same(mp.v_information(on_disk, Y, protocol), whole, atol=1e-5)
    assert set(sizes) == {1}


@pytest.mark.parametrize("protocol", ["calibrated", "paper"])
def test_the_seed_alone_fixes_the_result_and_the_callers_state_is_kept(protocol):
    x = torch.tensor(X, dtype=torch.float64, requires_grad=True)
    state = torch.get_rng_state()
    first = mp.v_information(x, Y, protocol, seed=3)
    assert_same(mp.v_information(x, Y, protocol, seed=3), first)
    assert (mp.v_information(x, Y, protocol, seed=4).bits != first.bits).all()
    assert torch.equal(torch.get_rng_state(), state)
    assert (x.detach().numpy() == X).all()


def test_lists_tensors_and_text_labels_are_all_the_same():
    plain = mp.v_information(X, Y)
    assert_same(mp.v_information(X.tolist(), [["z", "a", "m"][label] for label in Y]), plain)
    assert_same(mp.v_information(list(torch.from_numpy(X)), torch.from_numpy(Y) * 7 - 3), plain)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32])
def test_large_values_in_a_narrow_type_do_not_overflow(dtype):
    x = (torch.from_numpy(X) * 5000).to(dtype)
    assert_same(mp.v_information(x, Y), mp.v_information(x.double(), Y), atol=1e-6)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_gpu_agrees_with_the_cpu(protocol):
    on_gpu = mp.v_information(X, Y, protocol, device="cuda")
    assert_same(on_gpu, mp.v_information(X, Y, protocol), atol=2e-3)


def spoilt(value):
    x = X.copy()
    x[4, 1, 0, 7] = value
    return x


@pytest.mark.parametrize("protocol", ["calibrated", "paper"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": ["a"] * 30}, "Every example has the label 'a'"),
        ({"x": X[::5], "y": Y[::5]}, "there are 6, and a probe needs at least 10"),
        ({"y": ["a"] * 28 + ["b"] * 2}, "label 'b': it has 2"),
        ({"y": Y[:-1]}, "x has 30 examples but y has 29"),
        ({"y": [*Y[:-1], float("nan")]}, r"y\[29\] is missing"),
        ({"y": np.eye(3)[Y]}, "y must be a flat list"),
        ({"groups": Y}, "Too few groups"),
        ({"groups": [1, 2]}, "groups has 2 values for 30"),
        ({"x": X[:, 0, 0, 0]}, r"one feature is \(examples, 1\)"),
        ({"x": X[:, :0]}, "no empty axis"),
        ({"x": [[1.0]] * 29 + [[1.0, 2.0]]}, "same shape for every example"),
        ({"x": [["text"]] * 30}, "real numbers"),
        ({"x": spoilt(np.nan)}, r"x\[4, 1, 0, 7\] is nan"),
        ({"x": spoilt(-np.inf)}, r"x\[4, 1, 0, 7\] is -inf"),
        ({"test": [True] * 30}, "test is True for every example"),
        ({"test": [3, 4, 5]}, "True or False for each of the 30"),
        ({"test": Y == 1}, "training rows: No example has the label 1"),
        ({"test": np.arange(30) < 8}, "training rows: Too few examples of the label 0"),
        ({"y": np.linspace(0, 1, 30)}, "30 different numbers.*--target, target= or numeric=True"),
        ({"y": [f"{1900 + n}" for n in range(30)]}, "30 different numbers.*--target"),
        ({"y": [f"id {n // 3}" for n in range(60000)]}, "20,000, and a probe takes at most 1,000"),
        ({"seed": 0.5}, "seed takes a whole number"),
        ({"device": "abacus"}, "no device 'abacus'"),
        ({"protocol": "calibrated-1"}, "has been removed.*install mechprobe at commit 6a74e7c"),
        ({"protocol": "papers"}, "paper-code"),
        ({"protocol": "paper", "baseline": X[:, 0, 0]}, "A baseline needs"),
        ({"protocol": "calibrated", "baseline": X}, r"Give \(examples, k\)"),
        ({"protocol": "calibrated", "baseline": X[1:, 0, 0]}, "baseline has 29 examples"),
    ],
)
def test_bad_input_is_an_error_that_names_the_cause(protocol, options, message):
    with pytest.raises(mp.MechprobeError, match=message):
        mp.v_information(**{"x": X, "y": Y, "protocol": protocol, **options})


def test_the_measures_are_ordinary_tensors_that_a_caller_may_change():
    fields = vars(mp.v_information(X, Y)).values()
    assert not any(torch.is_tensor(values) and values.is_inference() for values in fields)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_users_own_test_rows_are_the_ones_scored_and_predicted(protocol):
    test = np.arange(30) % 5 == 0
    with pytest.warns(UserWarning, match="6 of the groups have both"):
        estimate = mp.v_information(X, Y, protocol, np.arange(30) // 2, test=test)
    assert (estimate.pointwise[:, 0, 0].isfinite().numpy() == test).all()
    assert (estimate.predicted[~test] == -1).all()
    right = estimate.predicted[test].numpy() == Y[test, None, None]
    np.testing.assert_allclose(right.mean(0), estimate.accuracy)


@pytest.mark.parametrize("room", [2, 0])
def test_running_out_of_memory_falls_back_to_fewer_cells(room, monkeypatch):
    whole, read = mp.v_information(X, Y), module.read_cells

    def cramped(name, x, cells, device):
        if len(cells) > room:
            raise torch.OutOfMemoryError
        return read(name, x, cells, device)

    monkeypatch.setattr(module, "read_cells", cramped)
    if room:
        assert_same(mp.v_information(X, Y), whole, atol=1e-6)
    else:
        with pytest.raises(mp.MechprobeError, match="Probing one cell takes"):
            mp.v_information(X, Y)


def test_labels_that_look_like_quantities_get_a_warning():
    years = 1900 + np.arange(60) % 20
    with pytest.warns(UserWarning, match="20 different numbers.*--target"):
        mp.v_information(np.random.default_rng(0).standard_normal((60, 2)), years)
