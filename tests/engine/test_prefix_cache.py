import dataclasses
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mechprobe as mp
from mechprobe.analyses.capture import activations_of, capture_together
from mechprobe.analyses.study import Scope, Study
from mechprobe.edits.adapter import Adapter
from mechprobe.engine import batches, prefixes
from mechprobe.engine.runtime import Runtime
from mechprobe.sweeps.families import find_families, find_heads
from tests import oracle
from tests.checkpoints import save_checkpoint

PASSAGES = [f"Aside {word}: nothing of note took place there." for word in "abcdef"]


def capture_family(model, family, wanted):
    studies = [Study(model, task, (), Scope(), Runtime()) for task in family]
    capture_together(studies, wanted)
    return {number: activations_of(studies[number]) for number in wanted}


def adapter():
    generator = torch.Generator().manual_seed(0)
    shapes = [(32, 2), (2,), (2, 32), (32,)]
    return Adapter(1, *(torch.randn(shape, generator=generator) for shape in shapes))


@pytest.fixture(scope="module")
def family(task):
    some = task.select(range(12))
    asked = dataclasses.replace(some, question="Which colour?", name="other question")
    longer = [mp.tasks.with_irrelevant(some, count, PASSAGES) for count in (2, 0, 1)]
    return [asked, *longer, mp.tasks.with_newlines(some)]


@pytest.fixture(scope="module")
def mixed(family):
    """One task whose examples begin alike in every way."""
    evidence, labels = (
        [value for task in family[1:4] for value in getattr(task, column)]
        for column in ("evidence", "labels")
    )
    return mp.ProbeTask(family[1].question, evidence, labels, answers=labels)


@pytest.fixture
def embedded(llama, monkeypatch):
    """The number of real tokens in each pass from the embeddings."""
    counts, run = [], type(llama).run

    def counting(self, inputs, *args, mask=None, **options):
        if not inputs.is_floating_point():
            counts.append(inputs.numel() if mask is None else int(mask.sum()))
        return run(self, inputs, *args, mask=mask, **options)

    monkeypatch.setattr(type(llama), "run", counting)
    return counts


def distinct_beginnings(sequences):
    return len({tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)})


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.lists(st.sampled_from(["a" * 8, "b" * 9, "c"]), max_size=6).map("".join)),
    st.integers(0, 60),
)
def test_every_prefix_is_true_and_is_taken_after_its_parent_has_run(texts, room):
    planned, done = prefixes.plan_prefixes(texts), []
    for wave in prefixes.waves(len(texts), planned, room):
        for number in planned.keys() & wave:
            parent, count = planned[number]
            assert parent in done
            assert texts[number][:count] == texts[parent][:count]
            assert count <= len(texts[number])
            assert parent not in planned or count > planned[parent].tokens
        done += wave
    assert sorted(done) == list(range(len(texts)))
    cost = sum(map(len, texts)) - sum(prefix.tokens for prefix in planned.values())
    assert cost >= distinct_beginnings(texts)


def test_a_family_matches_hugging_face_and_runs_each_beginning_once(
    llama, family, reference, embedded, monkeypatch
):
    monkeypatch.setattr(prefixes, "LEAST_SAVING", 1)
    captured = capture_family(llama, family, range(len(family))).values()
    for acts in captured:
        oracle.assert_matches(acts, reference)
        for example, pattern in zip(acts.shown, acts.attention, strict=True):
            output = reference(torch.tensor([acts.input_ids[example]]), output_attentions=True)
            expected = torch.cat(output.attentions)[:, :, acts.token_index[example]]
            torch.testing.assert_close(pattern.float(), expected, atol=1e-3, rtol=0)
    leads = [ids[: -len(acts.tokens)] for acts in captured for ids in acts.input_ids]
    questions = sum(acts.token_index.numel() for acts in captured)
    assert sum(embedded) == distinct_beginnings(leads) + questions


@pytest.mark.parametrize(
    "edit",
    [
        mp.Skip("mlp_out", 1),
        mp.Skip("attn_out", 0, heads=1, positions="question"),
        mp.Skip("attn_out", 0, replace="mean"),
        mp.Erase(layers=0),
        mp.Erase(layers=1, positions="last", onward=True),
        mp.Gap({"red": 0, "green": 2, "blue": 5}),
        adapter(),
    ],
    ids=lambda edit: edit.describe()["name"],
)
def test_reuse_changes_nothing_under_an_edit(llama, mixed, edit, embedded, monkeypatch):
    def measure():
        embedded.clear()
        values = mp.capture(llama, mixed, edits=edit).values
        return values, mp.accuracy(llama, mixed, edit, max_new_tokens=4).replies, sum(embedded)

    values, replies, cost = measure()
    monkeypatch.setattr(prefixes, "LEAST_SAVING", 10**6)
    plain_values, plain_replies, plain_cost = measure()
    torch.testing.assert_close(values, plain_values, atol=1e-4 * values.abs().max(), rtol=0)
    assert replies.equals(plain_replies)
    assert cost < plain_cost


@pytest.mark.parametrize("design", ["llama", "gpt2"])
def test_a_batch_may_be_wider_than_the_context(design, llama, mixed, tmp_path):
    """One row's long past and another's long rest add up, though no prompt is too long."""
    longest = max(map(len, mp.capture(llama, mixed, layers=0).input_ids))
    folder = save_checkpoint(tmp_path, design, max_position_embeddings=longest)
    oracle.assert_matches(mp.capture(folder, mixed, batch_size=36), oracle.load(folder))


def test_kept_keys_dont_grow_with_the_task(llama, task, reference, monkeypatch):
    from mechprobe.engine import prefix_cache

    twice = mp.tasks.with_newlines(task, [0, 1])
    held, store = [], prefix_cache._PrefixCache.store

    def watching(self, *args):
        store(self, *args)
        held.append(sum(piece.mask.numel() for kept in self._kept.values() for piece in kept))

    monkeypatch.setattr(prefix_cache._PrefixCache, "store", watching)
    monkeypatch.setitem(batches._KEYS_PER_BATCH, "cpu", 200)
    acts = mp.capture(llama, twice)
    oracle.assert_matches(acts, reference)
    assert max(held) <= 200 + 2 * max(map(len, acts.input_ids))
    assert held[-1] == 0


def test_a_member_is_the_same_to_the_last_digit_whoever_else_is_wanted(llama, family, embedded):
    together = capture_family(llama, family, range(len(family)))
    for number in range(len(family)):
        embedded.clear()
        (alone,) = capture_family(llama, family, [number]).values()
        assert torch.equal(alone.values, together[number].values)


@pytest.mark.slow
def test_a_member_pays_its_parents_no_more_than_their_questions(llama, task, embedded):
    variants = [mp.tasks.with_irrelevant(task, count, PASSAGES) for count in (3, 1, 0, 2)]
    for number, count in enumerate((3, 1, 0, 2)):
        embedded.clear()
        (acts,) = capture_family(llama, variants, [number]).values()
        cost = sum(embedded)
        embedded.clear()
        mp.capture(llama, variants[number])
        ending = len(acts.tokens) + len(llama.tokenizer("\n\nQuestion:")["input_ids"])
        assert cost <= sum(embedded) + count * len(task) * ending


def test_a_hook_left_on_the_model_sees_no_padding(llama, task):
    def steer(x, hook):
        return torch.cat([x[:, :-1], -x[:, -1:]], 1)

    with llama.hooked.hooks(fwd_hooks=[("blocks.0.hook_resid_post", steer)]):
        batched, alone = (
            mp.accuracy(llama, task, max_new_tokens=3, batch_size=n) for n in (None, 1)
        )
    assert batched.replies.equals(alone.replies)


def test_only_tasks_that_share_much_are_a_family(family):
    facts = mp.read_tasks("facts")
    tasks = [*facts, *family]
    heads, sizes = find_heads(tasks), [10**9] * len(tasks)
    alone = [(task,) for task in facts]
    assert find_families(tasks, heads, sizes, 5) == [*alone, *[tuple(family)] * 5]
    halves = [*[tuple(family[:3])] * 3, *[tuple(family[3:])] * 2]
    assert find_families(tasks, heads, sizes, 3) == [*alone, *halves]


@pytest.mark.parametrize("edit", [(), mp.Skip("mlp_out", 0, replace="mean")], ids=["none", "mean"])
@pytest.mark.slow
def test_a_sweep_gives_each_task_what_it_gets_alone(llama, family, edit, tmp_path, embedded):
    cells = {"sites": "resid_post", "layers": 1, "positions": "last"}
    mp.sweep(llama, family, tmp_path, edit_sets=[edit], keep_activations=True, **cells)
    swept = sum(embedded)
    kept = map(mp.load_activations, tmp_path.glob("*.safetensors"))
    found = {acts.attributes["task"]: acts.values for acts in kept}
    embedded.clear()
    for task in family:
        expected = mp.capture(llama, task, edits=edit, **cells).values
        torch.testing.assert_close(found[task.name], expected, atol=1e-4, rtol=1e-4)
    # A mean is each task's own, so nothing that comes after it can be shared with another.
    assert swept == sum(embedded) if edit else swept < 0.8 * sum(embedded)


@pytest.mark.slow
def test_a_member_that_fails_late_leaves_the_others(llama, family, tmp_path, caplog, monkeypatch):
    from mechprobe.analyses import capture

    def fill(acts, *args, fill=capture._fill):
        if acts.attributes["task"] == family[1].name:
            raise mp.MechprobeError("It broke.")
        fill(acts, *args)

    monkeypatch.setattr(capture, "_fill", fill)
    done = mp.sweep(llama, family[:3], tmp_path, layers=0, positions="last")
    assert [run.status for run in done.runs] == ["new", "failed", "new"]
    assert "3 related tasks one by one: It broke." in caplog.text


@pytest.mark.slow
def test_a_member_that_cant_be_run_is_no_member(llama, family, tmp_path, caplog):
    long = dataclasses.replace(family[2], name="long", question="Why? " * llama.cfg.n_ctx)
    done = mp.sweep(llama, [long, *family[1:3]], tmp_path, layers=0, positions="last")
    assert [run.status for run in done.runs] == ["failed", "new", "new"]
    assert "one by one" not in caplog.text


def test_a_batch_that_runs_out_of_memory_is_done_again_in_halves(
    llama, mixed, reference, monkeypatch
):
    run, calls = type(llama).run, itertools.count()

    def failing(self, inputs, *args, **options):
        stream = run(self, inputs, *args, **options)
        if len(inputs) > 1 and next(calls) % 2 == 0:
            raise torch.OutOfMemoryError
        return stream

    monkeypatch.setattr(type(llama), "run", failing)
    oracle.assert_matches(mp.capture(llama, mixed), reference)
    assert next(calls) > 2
