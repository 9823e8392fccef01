"""Sources, knockouts, windows and noise, against whole passes through Hugging Face's model."""

import dataclasses
import itertools
from contextlib import ExitStack

import numpy as np
import pytest
import torch

import mechprobe as mp
from mechprobe.analyses.study import Study
from mechprobe.cli import main
from mechprobe.engine.batches import make_batch
from mechprobe.engine.runtime import Runtime
from tests import oracle
from tests.analyses.patch_oracle import run
from tests.checkpoints import save_checkpoint

# Model-written. Row 1's answers begin alike.
CLEAN = ["The note says red and the door is", "The laptop in that says 7 and the password is"]
CLEAN += ["The note says blue so the colour of the door is"]
CORRUPTED = ["The note says green and the door is", "The laptop in that says 9 and the password is"]
CORRUPTED += ["The note says red so the colour of the door is"]
ANSWERS, RIVALS = ["red", "7", "blue"], ["green", "9", "red"]
NOTHING = mp.Hook("blocks.0.hook_mlp_out", lambda x, hook: x)
CLOSE = {"atol": 2e-4, "rtol": 1e-3}


@pytest.fixture(scope="module")
def rows():
    spans = {"word": ANSWERS, "verb": ["says"] * 3}
    given = {"answers": ANSWERS, "rivals": RIVALS, "spans": spans, "name": "rows"}
    return mp.ProbeTask(prompts=CLEAN, corrupted=CORRUPTED, **given)


@pytest.fixture(scope="module")
def designs(llama, reference, tmp_path_factory):
    """Each design's model, and Hugging Face's. LLaMA's has grouped queries."""

    def load(design):
        if design == "llama":
            return llama, reference
        folder = save_checkpoint(tmp_path_factory.mktemp(design), design)
        return mp.load_model(folder, device="cpu"), oracle.load(folder)

    return load


class Row:
    """One prompt, followed by the tokens that its two answers share."""

    def __init__(self, tokenizer, prompt, word, answer, rival):
        prompt_ids = tokenizer(prompt)["input_ids"]
        one, other = (tokenizer(f"{prompt} {end}")["input_ids"] for end in (answer, rival))
        part = next(i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
        self.ids, self.answer, self.rival = one[:part], one[part], other[part]
        self.at = {"last": list(range(len(prompt_ids) - 1, part))}
        for name, text in (("word", word), ("verb", "says")):
            self.at[name] = list(oracle.tokens_of(tokenizer, prompt, text))

    def difference(self, logits):
        return float(logits[self.answer] - logits[self.rival])


def both(tokenizer):
    for clean, corrupted, answer, rival in zip(CLEAN, CORRUPTED, ANSWERS, RIVALS, strict=True):
        yield (
            Row(tokenizer, clean, answer, answer, rival),
            Row(tokenizer, corrupted, rival, answer, rival),
        )


def attention_of(reference, layer):
    return oracle.module(reference, "attn_out", layer)


def projections(reference, layer):
    """The modules that give keys and values, each with which of its outputs those are."""
    attention, config = attention_of(reference, layer), reference.config
    width = config.hidden_size
    if config.model_type == "gpt2":
        return [(attention.c_attn, torch.arange(3 * width) >= width)]
    if config.model_type == "gpt_neox":
        head = width // config.num_attention_heads
        return [(attention.query_key_value, torch.arange(3 * width) // head % 3 > 0)]
    return [(attention.k_proj, slice(None)), (attention.v_proj, slice(None))]


def seeing_donor(reference, layer, donor, own, source):
    """The activations when this layer has the donor's keys and values at the source."""
    given = {}

    def swap(module, inputs, out, columns):
        if module not in given:
            given[module] = out[0]
            return out
        out = out.clone()
        for taken, into in zip(donor.at[source], own.at[source], strict=True):
            out[0, into, columns] = given[module][taken, columns]
        return out

    with ExitStack() as stack:
        for module, columns in projections(reference, layer):
            hook = lambda *args, columns=columns: swap(*args, columns)  # noqa: E731
            stack.enter_context(module.register_forward_hook(hook))
        run(reference, donor.ids)
        return run(reference, own.ids)[1]


def writing(key, given, at):
    def write(x):
        x[at] = given[key][at]

    return key, write


def by_source(reference, pairs, site, layers, positions, sources):
    heads = [(head,) for head in range(4)] if site == "head_out" else [()]
    found = []
    for (donor, own), layer in itertools.product(pairs, layers):
        before = own.difference(run(reference, own.ids)[0])
        for position, source in itertools.product(positions, sources):
            mixed = seeing_donor(reference, layer, donor, own, source)
            for head in heads:
                change = writing((site, layer), mixed, (own.at[position], *head))
                found.append(own.difference(run(reference, own.ids, [change])[0]) - before)
    return np.array(found)


@pytest.mark.parametrize(
    ("design", "site", "edits"),
    [
        ("llama", "head_out", ()),
        ("llama", "attn_out", NOTHING),
        ("gpt2", "head_out", ()),
        ("gpt_neox", "attn_out", ()),
    ],
)
def test_a_head_sees_the_donor_at_one_source_alone(design, site, edits, designs, rows):
    (model, reference), sources = designs(design), ["word", "verb", "last"]
    result = mp.patch(model, rows, site, [2, 1], "last", sources=sources, edits=edits)
    expected = by_source(reference, both(model.tokenizer), site, [2, 1], ["last"], sources)
    np.testing.assert_allclose(result.pointwise.values.ravel(), expected, **CLOSE)
    assert result.source.values.tolist() == sources and abs(expected).max() > 0.01
    if not edits:  # The verb comes before the prompts differ.
        assert not result.pointwise.sel(source="verb").any()


def test_a_source_may_stand_elsewhere_in_the_donor(llama, reference):
    prompts = ["The note says red and the door is", "The note in that says green so the door is"]
    prompts += ["The note says 12 and the door is"]
    words = ["red", "green", "12"]
    task = mp.ProbeTask(prompts=prompts, answers=words, spans={"word": words}, name="moved")
    result = mp.patch(llama, task, None, [1], "last", [(0, 1), (2, 0)], sources="word")
    pair = [Row(llama.tokenizer, prompts[i], words[i], "red", "green") for i in (0, 1)]
    expected = by_source(reference, [pair], "head_out", [1], ["last"], ["word"])
    np.testing.assert_allclose(result.pointwise[0].values.ravel(), expected, **CLOSE)
    assert result.pointwise[1].isnull().all() and result.pairs_left_out.sel(source="word") == 1


def test_screening_and_little_memory_give_the_same_sources(llama, rows):
    options = {"positions": ["verb", "last"], "sources": ["word", "verb"]}
    with pytest.raises(mp.MechprobeError, match='"word" comes after the position'):
        mp.patch(llama, rows, positions="verb", sources="word")
    exact = mp.patch(llama, rows, **options)
    assert "comes after a position in 3 of 3" in exact.attrs["notes"]
    small = mp.patch(llama, rows, memory_gb=1e-6, batch_size=2, **options)
    np.testing.assert_allclose(small.pointwise, exact.pointwise, **CLOSE)
    screened = mp.patch(llama, rows, method="screened", **options)
    np.testing.assert_allclose(screened.share, exact.share, atol=0.02)


def blocked(reference, ids, layers, queries, keys):
    """All the logits, with a mask of one's own given to these layers."""
    mask = torch.full((len(ids), len(ids)), -torch.inf).triu(1)
    mask[torch.tensor(queries)[:, None], torch.tensor(keys)] = -torch.inf

    def give(module, args, kwargs):
        return args, kwargs | {"attention_mask": mask[None, None]}

    with ExitStack() as stack, torch.no_grad():
        for layer in layers:
            attention = attention_of(reference, layer)
            stack.enter_context(attention.register_forward_pre_hook(give, with_kwargs=True))
        return reference(torch.tensor([ids])).logits[0]


@pytest.mark.parametrize(
    ("design", "window", "options"),
    [
        ("llama", 1, {}),
        ("llama", 2, {"edits": NOTHING}),
        ("gpt2", 3, {"memory_gb": 1e-6}),
        ("gpt_neox", 2, {}),
    ],
)
def test_a_knockout_is_a_mask_in_a_window_of_layers(design, window, options, designs, rows):
    model, reference = designs(design)
    positions, sources = ["word", "last"], ["verb", "word", "last"]
    result = mp.knockout(model, rows, None, positions, sources, window, **options)
    windows = {1: [[0], [1], [2]], 2: [[0], [0, 1], [1, 2]], 3: [[0, 1], [0, 1, 2], [1, 2]]}
    intact, expected = [], []
    for row, _ in both(model.tokenizer):
        intact.append(row.difference(run(reference, row.ids)[0]))
        for layers, position, source in itertools.product(windows[window], positions, sources):
            logits = blocked(reference, row.ids, layers, row.at[position], row.at[source])
            expected.append(row.difference(logits[-1]) - intact[-1])
    assert result.pointwise.dims == ("example", "layer", "position", "source")
    np.testing.assert_allclose(result.pointwise.values.ravel(), expected, **CLOSE)
    np.testing.assert_allclose(result.intact, intact, **CLOSE)
    assert np.abs(expected).max() > 0.01


def test_a_knockouts_summary_names_the_routes_that_harm_and_draws_each_source(llama, rows):
    result = mp.knockout(llama, rows, sources=["verb", "word"])
    assert mp.summary_of(result).answers[0].verdict == "Not shown"
    result.logit_diff.loc[{"layer": [1, 2]}] = [[[5, -2]], [[5, -3]]]
    result.p_value.loc[{"layer": [1, 2]}] = 0.001
    summary = mp.summary_of(result)
    (answer,), (chart,) = summary.answers, summary.curves().panels
    assert '"word" lowers the logit difference at layers 1-2, and most at layer 2' in answer.text
    assert "verb" not in answer.text
    drawn = {series.name: series.mean[2] for series in chart.series}
    assert drawn == {"last token to verb": 5, "last token to word": -3}


def test_a_knockout_takes_any_metric(llama, reference, rows):
    aliases = [["red", "12"], ["7"], ["blue"]]
    task, tokenizer = dataclasses.replace(rows, answers=aliases, rivals=None), llama.tokenizer
    expected = {"log_prob": [], "kl": []}
    for (row, _), prompt, own in zip(both(tokenizer), CLEAN, aliases, strict=True):
        last, totals = row.at["last"][0], []
        for layers in ([], [1]):
            each = []
            for ids in (tokenizer(f"{prompt} {alias}")["input_ids"] for alias in own):
                queries = list(range(last, len(ids)))
                log_p = blocked(reference, ids, layers, queries, row.at["word"]).log_softmax(1)
                each.append(sum(log_p[n, ids[n + 1]] for n in queries[:-1]))
            totals.append(torch.stack(each).logsumexp(0))
        expected["log_prob"].append(totals[1] - totals[0])
        usual, new = (
            blocked(reference, row.ids, layers, row.at["last"], row.at["word"])[-1].log_softmax(0)
            for layers in ([], [1])
        )
        expected["kl"].append((usual.exp() * (new - usual)).sum())
    for name, given in (("log_prob", task), ("kl", rows)):
        result = mp.knockout(llama, given, [1], sources="word", metric=name)
        np.testing.assert_allclose(result.pointwise.values.ravel(), expected[name], atol=2e-5)


@pytest.mark.parametrize("positions", ["last", "all"])
def test_the_edit_blocks_what_the_map_does(positions, llama, reference, rows):
    edit = mp.Knockout([0, 1], positions, sources=["word", "verb"])
    result = mp.lens(llama, rows, "resid_post", [2], edits=edit)
    expected = []
    for row, _ in both(llama.tokenizer):
        queries = row.at.get(positions, list(range(len(row.ids))))
        logits = blocked(reference, row.ids, [0, 1], queries, row.at["word"] + row.at["verb"])
        expected.append(row.difference(logits[-1]))
    np.testing.assert_allclose(result.pointwise.values.ravel(), expected, **CLOSE)


def restored(reference, row, given, site, layers, position, *first):
    changes = [writing((site, layer), given, row.at[position]) for layer in layers]
    return run(reference, row.ids, [*first, *changes])[0]


def test_a_window_patches_its_layers_at_once(llama, reference, rows):
    sites, positions = ["mlp_out", "resid_post"], ["word", "last"]
    result, expected = mp.patch(llama, rows, sites, [0, 2], positions, window=3), []
    for donor, own in both(llama.tokenizer):
        given, before = run(reference, donor.ids)[1], own.difference(run(reference, own.ids)[0])
        for cell in itertools.product(sites, [[0, 1], [1, 2]], positions):
            expected.append(own.difference(restored(reference, own, given, *cell)) - before)
    np.testing.assert_allclose(result.pointwise.values.ravel(), expected, **CLOSE)


def noise_of(model, task, **options):
    """What is added to the embeddings, as `[draw][example][token, d_model]`."""
    analysis = mp.Patch(**options)
    noised = analysis.align(Study(model, task, (), analysis, Runtime())).setup
    with torch.no_grad():
        count = len(noised.task)
        streams = [
            noised.executor.run(make_batch(noised.prompts, [i]), stop=0) for i in range(count)
        ]
    added = [(stream - streams[i % len(task)])[0] for i, stream in enumerate(streams)]
    return [added[start : start + len(task)] for start in range(len(task), count, len(task))]


@pytest.mark.parametrize(("design", "metric"), [("llama", "logit_diff"), ("gpt2", "kl")])
def test_tracing_restores_a_noised_prompt_and_averages_the_draws(design, metric, designs, rows):
    (model, reference), options = designs(design), {"noise": "word", "draws": 2, "seed": 4}
    cells = ["attn_out", "resid_post"], [1], ["word", "last"]
    result = mp.patch(model, rows, *cells, window=2, metric=metric, **options)
    expected = []
    for draw, (i, (row, _)) in itertools.product(
        noise_of(model, rows, **options), enumerate(both(model.tokenizer))
    ):
        clean, given = run(reference, row.ids)

        def score(logits, row=row, clean=clean):
            kl = (clean.softmax(0) * (clean.log_softmax(0) - logits.log_softmax(0))).sum()
            return -float(kl) if metric == "kl" else row.difference(logits)

        noise = ("resid_pre", 0), lambda x, noise=draw[i]: x[: len(noise)].add_(noise)
        before = score(run(reference, row.ids, [noise])[0])
        each = itertools.product(cells[0], [[0, 1]], cells[2])
        after = [score(restored(reference, row, given, *cell, noise)) for cell in each]
        expected.append(np.array([score(clean), *after]) - before)
    expected = np.reshape(expected, (2, 3, -1)).mean(0)
    np.testing.assert_allclose(result.total, expected[:, 0], **CLOSE)
    np.testing.assert_allclose(result.pointwise.values.reshape(3, -1), expected[:, 1:], **CLOSE)


def test_noise_is_seeded_and_three_deviations_on_the_span_alone(llama, reference, rows):
    drawn, values = noise_of(llama, rows, noise="word", draws=20), []
    for draw in drawn:
        for noise, (row, _) in zip(draw, both(llama.tokenizer), strict=True):
            assert noise.any(1).nonzero()[:, 0].tolist() == row.at["word"]
            values.append(noise[row.at["word"]])
    values, deviation = torch.cat(values), reference.get_input_embeddings().weight.std().item()
    assert values.std() == pytest.approx(3 * deviation, rel=0.05)
    assert abs(values.mean()) < 0.3 * deviation and len(values.unique(dim=0)) == len(values)
    alone, other = (noise_of(llama, rows.select([2]), noise="word", seed=s)[0][0] for s in (0, 1))
    assert torch.equal(alone, drawn[0][2]) and not torch.equal(alone, other)


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        (mp.knockout, {"positions": "verb", "sources": "word"}, '"word" comes after the position'),
        (mp.knockout, {"sources": "all"}, "nothing to attend to"),
        (mp.knockout, {"sources": "wrod"}, "sources can't be 'wrod'"),
        (mp.knockout, {"sources": []}, "sources is empty"),
        (mp.knockout, {"window": 0}, "window can't be 0"),
        (mp.lens, {"edits": mp.Knockout(0, "verb", "last")}, '"last" comes after the position'),
        (mp.lens, {"edits": mp.Knockout(0, 2, "0-2")}, "nothing to attend to"),
        (mp.lens, {"edits": mp.Knockout(7, sources="word")}, "no layer 7"),
        (mp.patch, {"sites": "mlp_out", "sources": "word"}, "Choose head_out or attn_out"),
        (mp.patch, {"sites": "head_out", "window": 3}, "takes no window"),
        (mp.patch, {"noise": "wrod"}, "noise can't be 'wrod'"),
        (mp.patch, {"noise": "word", "pairs": [(0, 1)]}, "Leave pairs out"),
        (mp.patch, {"noise": "word", "draws": 0}, "draws can't be 0"),
        (mp.patch, {"draws": 3}, "Give noise too"),
    ],
)
def test_a_route_that_makes_no_sense_is_refused(call, options, message, llama, rows):
    with pytest.raises(mp.MechprobeError, match=message):
        call(llama, rows, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("knockout --sources answer question --positions answer:last", None),
        ("knockout --sources answer --window 3", "attention knockout in windows of 3 layers"),
        ("patch --sources answer question --positions last --max-pairs 4", "patching by source"),
        ("patch --noise answer --draws 2 --window 2 --positions last --max-pairs 4", "tracing"),
    ],
)
def test_each_route_has_a_command(flags, said, llama_folder, task_file, tmp_path, capsys):
    command, *flags = flags.split()
    line = [command, str(task_file), "--model", str(llama_folder), "--out", str(tmp_path), *flags]
    assert main([*line, "--dry-run"]) == (0 if said else 2)
    if said:
        assert main(line) == 0
        (saved,) = tmp_path.rglob("result.nc")
        assert said in mp.summary_of(mp.load_result(saved)).headings()[1]
        assert (saved.parent / "heatmap.png").exists() and (tmp_path / "report.html").exists()
    else:
        assert "comes after the position" in "".join(capsys.readouterr())
