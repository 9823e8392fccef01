"""Results whose contents are known, built with no model."""

from dataclasses import asdict, replace

import numpy as np

import mechprobe as mp
from mechprobe.results import schema
from mechprobe.results.measures import BITS, SHARE

SITES = ("resid_post", "mlp_out", "attn_out")
TOKENS = ["What", " is", " the", " vault", " code", "?", "<|im_end|>", "\n", "Answer", ":"]
ROLES = ["other"] * 3 + ["entity"] * 2 + ["other", "template", "template", "cue", "cue"]
AWKWARD = ["<s>", "</script>", "$x$", "$\\nope{$", "😀", "日本", "a\nb", "<!--", "&amp;", "<b>_"]


def measures(bits, passes):
    return {
        "bits": bits,
        "low": bits - 0.1,
        "high": bits + 0.2,
        "accuracy": np.clip(0.5 + bits / 2, 0, 1),
        "p_value": np.where(passes, 0.001, 0.6),
    }


def make_result(
    *,
    layers=(0, 1, 2, 3),
    sites=SITES,
    tokens=TOKENS,
    roles=ROLES,
    labels=("red", "blue"),
    examples=20,
    peak=0.9,
    groups=None,
    **attributes,
):
    """Noise, but for two cells at the last site: `peak` at [-2, 4], and half that at [-1, -1]."""
    shape = (len(sites), len(layers), len(tokens))
    pointwise = np.random.default_rng(0).normal(0, 0.05, (examples, *shape))
    pointwise[:, -1, -1, -1] += peak / 2
    pointwise[:, -1, max(len(layers) - 2, 0), min(4, len(tokens) - 1)] += peak
    bits = pointwise.mean(0)
    return schema.build_result(
        BITS,
        measures(bits, np.abs(bits) > 0.2),
        pointwise,
        schema.unit_axis(
            [labels[i % len(labels)] for i in range(examples)],
            groups,
            range(2, examples + 2),
            [f"Passage {i} says {labels[i % len(labels)]}." for i in range(examples)],
        ),
        schema.map_axes(sites, layers, range(len(tokens)), tokens, roles[: len(tokens)]),
        {
            "analysis": "probe",
            "estimator": attributes.get("protocol", "calibrated-2"),
            "last_position": len(tokens) - 1,
            "task": "vault",
            "question": "What is the vault code?",
            "model": "tiny",
            "protocol": "calibrated",
            "seed": 0,
            "edits": [],
            "warnings": [],
            "prompt": "Passage 0 says red.\nWhat is the vault code?\nAnswer:",
            "command": "mechprobe probe vault.csv --out runs",
        }
        | attributes,
    )


def make_difference(comparison="a minus b", peak=-0.9, **options):
    """As `compare` would give, but without the two maps themselves."""
    result = make_result(peak=peak, kind="difference", comparison=comparison, **options)
    sides = options.get("sides", [{"versions": "{}"}] * 2)
    return schema.with_attributes(result, metric=asdict(replace(BITS, two_sided=True)), sides=sides)


CHANGE = mp.Measure("logit_diff", "nats", "Change in logit difference", two_sided=True)
SHIFT = mp.Measure("shift", "volts", "Shift in pitch", two_sided=True)


def make_other(metric=SHIFT, peak=-3.0, heads=None, unit="example", tested=True, extra=(), **attrs):
    """Named positions, out of order. Noise, but for `peak` at layer 1 of "city", and head 2."""
    sites = ["head_out"] if heads else ["resid_post", "mlp_out"]
    shape = (len(sites), 4, 3, *([heads] if heads else []))
    pointwise = np.random.default_rng(0).normal(0, abs(peak) / 30 or 0.1, (12, *shape))
    pointwise[(slice(None), -1, 1, 2, *([2] if heads else []))] += peak
    names = ["city:last", "last", "city"]
    score, margin = pointwise.mean(0), abs(peak) / 10 or 0.1
    p_value = np.where(np.abs(score) > 2 * margin, 0.001, 0.6) if tested else score * np.nan
    return schema.build_result(
        metric,
        {metric.name: score, "low": score - margin, "high": score + margin, "p_value": p_value}
        | {name: make(score) for name, make in dict(extra).items()},
        pointwise,
        schema.unit_axis([], None, None, [f"Prompt {i}" for i in range(12)], unit),
        schema.map_axes(sites, range(4), [2, 0, 1], names, ["span", "last", "span"], heads or 0),
        {"analysis": "pitch", "task": "cities", "model": "tiny", "last_position": 0, "seed": 0}
        | attrs,
    )


def target(example, layer, head, position):
    """The one earlier token that takes most of a head's weight, in `add_attention`."""
    return 1 + (example + 2 * layer + 3 * head + position) % 10


def add_attention(result, heads=3, before=12, words=()):
    """For one example per label: 0.6 on the `target`, and the rest spread at random."""
    random = np.random.default_rng(1)
    layers, positions = result.sizes["layer"], result.sizes["position"]
    shown = range(len(set(result.label.values)))
    patterns, tokens = [], []
    for example in shown:
        earlier = [*words, *(f" w{i}" for i in range(len(words), before + example))]
        tokens.append([*earlier, *result.token.values])
        spread = random.exponential(size=(layers, heads, positions, len(tokens[-1])))
        spread = np.tril(spread, len(earlier))
        pattern = 0.4 * spread / spread.sum(-1, keepdims=True)
        index = np.indices(pattern.shape[:3])
        pattern[(*index, target(example, *index))] += 0.6
        patterns.append(pattern)
    queries = [range(len(own) - positions, len(own)) for own in tokens]
    return schema.with_attention(result, shown, patterns, tokens, queries)


def add_controls(result, bag=0.3, beyond=0.4, shuffled=0.0):
    """Each control is zero but for its first cell."""

    def one_cell(bits):
        values = np.zeros(result.bits.shape)
        values[0, 0, 0] = bits
        return measures(values, values > 0.2)

    maps = {"shuffled_labels": shuffled, "random_weights": 0.25, "beyond_tokens": beyond}
    baselines = {"bag_of_tokens": bag, "token_identity": 0.02}
    maps = {name: one_cell(bits) for name, bits in maps.items()}
    baselines = {name: measures(np.array(bits), bits > 0.2) for name, bits in baselines.items()}
    result = schema.with_stack(result, "control", result.bits.dims, maps)
    return schema.with_stack(result, "baseline", (), baselines)


def add_usage(result, used=(0.1, 1.5, 0.7), intact=-0.1, **erased):
    used, encoded = np.array(used), np.linspace(0.2, 0.8, len(used))
    values = {
        "encoded": encoded,
        "encoded_low": encoded - 0.1,
        "encoded_high": encoded + 0.1,
        "bits_left": encoded / 4,
        "effect": used + 0.2,
        "placebo_effect": np.full(len(used), 0.2),
        "used": used,
        "used_low": used - 0.3,
        "used_high": used + 0.3,
    }
    erasure = {"site": "resid_post", "positions": "last", "onward": True, "held_out": 8}
    result = result.assign_coords(erased_layer=range(len(used)))
    result = result.assign({name: ("erased_layer", column) for name, column in values.items()})
    erasure |= {"intact": intact, "reaches_last": True} | erased
    return schema.with_attributes(result, erasure=erasure)


def add_patching(result, distinguishes=1):
    """Three used cells at the last token. The cell with the most bits isn't one of them."""
    share = np.random.default_rng(2).normal(0, 0.004, result.bits.shape)
    share[2, 1, -1], share[1, 2, -1], share[0, -1, -1], share[1, 0, 0] = 0.46, -0.23, 1, 0.02
    held, used = result.p_value.values <= 0.05, np.abs(share) >= 0.05
    names = ("held_and_used", "used_only", "held_only")
    columns = {f"patch_{name}": values for name, values in _patched(share).items()}
    columns["verdict"] = np.select([held & used, used, held], names, "neither")
    declared = [
        replace(CHANGE, name="patch_logit_diff", interval="patch_"),
        replace(SHARE, name="patch_share"),
    ]
    result = schema.with_measures(result, declared)
    return result.assign({k: (result.bits.dims, v) for k, v in columns.items()}).assign_attrs(
        distinguishes=distinguishes, patch_total=10.0, patch_pairs=12, held_only_share=0.03
    )


def _patched(share):
    p_value = np.where(np.abs(share) > 0.015, 0.001, 0.6)
    ends = {"low": 10 * share - 0.1, "high": 10 * share + 0.1}
    return {"logit_diff": 10 * share, "share": share, "p_value": p_value} | ends


def make_patched(heads=None, **attributes):
    """A share of -30% at layer 1 of "city", and head 2."""
    extra = {"share": lambda score: score / 10}
    result = make_other(CHANGE, -3, heads, "pair", extra=extra, analysis="patch", **attributes)
    result = result.assign(total=("pair", np.full(12, 10.0)))
    return result.assign_coords(recipient=("pair", np.arange(12)))


def make_neurons(layers=6, neurons=3000):
    """Noise, but for neuron 100 * layer + 7 of each layer, whose effect grows with the layer."""
    pointwise = np.random.default_rng(0).normal(0, 0.01, (4, 1, layers, 1, neurons))
    for layer in range(layers):
        pointwise[:, 0, layer, 0, 100 * layer + 7] += 1 + layer
    score = pointwise.mean(0)
    ends = {"low": score - 0.2, "high": score + 0.2, "p_value": np.where(score > 0.5, 0.001, 1)}
    return schema.build_result(
        CHANGE,
        {"logit_diff": score, "share": score / 20} | ends,
        pointwise,
        schema.unit_axis([], None, None, [f"Prompt {i}" for i in range(4)], "pair"),
        schema.map_axes(["neuron"], range(layers), [0], ["last"], ["last"], neurons),
        {"analysis": "patch", "task": "cities", "model": "tiny", "last_position": 0},
    ).assign(total=("pair", np.full(4, 20.0)))


def make_steered():
    """A result with one axis."""
    pointwise = np.random.default_rng(0).normal([-1, 1, 2], 0.1, (12, 3))
    score = pointwise.mean(0)
    return schema.build_result(
        CHANGE,
        {"logit_diff": score, "low": score - 0.1, "high": score + 0.1, "p_value": score * 0},
        pointwise,
        schema.unit_axis([], None, None, [f"Prompt {i}" for i in range(12)]),
        [schema.Axis("strength", [-1.0, 1.0, 2.0])],
        {"analysis": "push", "task": "cities", "model": "tiny"},
    )


def like_the_demo():
    """The question's tokens, two baselines, and patching that measured only the last token."""
    result = make_result(positions="question", template="{evidence} {question}")
    result = add_patching(add_controls(result).drop_dims("control"))
    return result.assign(patch_measured=(result.position == 9).broadcast_like(result.bits))


def make_lens():
    """At the last token the rival leads in layer 0, and the answer from layer 2."""
    metric = mp.Measure("logit_diff", "nats", "Logit difference", two_sided=True)
    result = make_other(metric, analysis="lens")
    course = np.array([-0.75, 0.1, 9.5, 3.6])
    result.logit_diff[0, :, 1], result.p_value[0, :, 1] = course, [0.001, 0.6, 0.001, 0.001]
    result.low[0, :, 1], result.high[0, :, 1] = course - 0.3, course + 0.3
    return result


def make_transfer(peak=0.9):
    """Reversed at resid_post's layer 1, and transferred at `make_result`'s two cells."""
    result = make_result(peak=peak, analysis="transfer", fitted_on="cities")
    auroc = 0.5 + result.bits.clip(-1, 1) / 2
    outcome = np.where(result.p_value <= 0.05, "transfers", "nothing").astype("U16")
    auroc[0, 1, -1], outcome[0, 1, -1], result.bits[0, 1, -1] = 0.04, "reverses", -3
    ranks = (auroc.dims, np.where(outcome == "nothing", 0.7, 0.003))
    return result.assign(auroc=auroc, rank_p_value=ranks, outcome=(auroc.dims, outcome))


def make_numeric(examples=60):
    """Latitude and longitude, predicted better at each layer."""
    random = np.random.default_rng(3)
    truth = random.uniform(-1, 1, (examples, 2)) * [60, 170]
    noise = random.normal(size=(examples, 1, 3, 1, 2)) * np.array([40, 25, 10])[:, None, None]
    predicted = truth[:, None, None, None] + noise
    r2 = 1 - (noise**2).mean(0) / truth.var(0)
    bits = -np.log2(1 - r2).sum(-1) / 2
    result = schema.build_result(
        BITS,
        {"bits": bits, "low": bits - 0.1, "high": bits + 0.1, "p_value": bits * 0, "r2": r2},
        bits + random.normal(size=(examples, 1, 3, 1)),
        schema.unit_axis([], None, None, [f"Place {i}" for i in range(examples)]),
        schema.map_axes(["resid_post"], range(3), [0], ["last"], ["last"]),
        {"analysis": "probe", "task": "places", "model": "tiny", "last_position": 0}
        | {"protocol": "calibrated"},
        targets={"latitude": truth[:, 0], "longitude": truth[:, 1]},
    )
    return result.assign(predicted=((*result.pointwise.dims, "target"), predicted))


def findings(result):
    """The answers, and then the details."""
    summary = mp.summary_of(result)
    return [*map(str, summary.answers), *summary.details]


def awkward_result():
    text = " ".join(AWKWARD)
    result = make_result(
        tokens=AWKWARD,
        labels=["<i>$a$", "_</script>😀"],
        **dict.fromkeys(["task", "question", "model", "prompt", "command"], text),
        edits=[{"name": text}],
        warnings=[text],
    )
    return add_usage(add_controls(add_attention(result, words=AWKWARD)))
