"""The terms that summaries and the page use, each with its definition."""

import re
from collections.abc import Sequence

from mechprobe.locations.sites import SITE_TABLE
from mechprobe.results.measures import USED_SHARE

# By term: the pattern that finds it in a text, and what it means.
_TERMS = {
    "cell": (r"\bcells?\b", "{cell}"),
    "probe": (r"\bprobes?\b", "a linear model that predicts the label or number from activations"),
    "bits": (
        r"\bbits\b",
        "V-information, or how much better a probe predicts unseen examples with the activations "
        "than without; 1 bit settles a choice between two",
    ),
    "whole-map test": (
        r"whole-map test|\bpass(es)?\b",
        "chance would give any {noun} such a score in at most 1 run of 20",
    ),
    "tie": (r"\bties?\b", "to pass, and lie within the best cell's 95% interval"),
    "R²": ("R²", "the part of a number's variance that the probe predicts in unseen examples"),
    "AUROC": ("AUROC", "how well the probe ranks examples: 1 is right, 0.5 chance and 0 reversed"),
    "bag of tokens": ("bag of tokens", "the counts of a prompt's tokens, in no order"),
    "shuffled labels": ("shuffled labels", "the same probes on labels dealt out at random"),
    "random weights": ("random weights", "the same probes on an untrained copy of the model"),
    "patching": (
        r"[Pp]atch(ing|ed)\b",
        "running a prompt with one cell's activation taken from a paired prompt with another "
        "answer",
    ),
    "logit difference": (
        "[Ll]ogit difference",
        "one answer's logit less the other's, in nats; 1 nat multiplies the odds by 2.7",
    ),
    "share": (
        r"[Aa] share of|no shares",
        "what patching a cell does to the answer, over what swapping the whole prompt does",
    ),
    "used": (
        r"is used|depends on \d|verdicts:",
        f"passes the test under patching, with a share of at least {USED_SHARE:.0%} either way",
    ),
    "held only": (
        r"held.only",
        "a probe reads the cell, and swapping it, or the label's own direction in it, is shown to "
        f"do little in every pair: under {USED_SHARE:.0%} on average",
    ),
    "label's own direction": (
        "own direction",
        "the subspace in which the labels' mean activations differ, fitted on other groups",
    ),
    "direct contribution": (
        "direct contribution",
        "what a component writes straight to the logits, apart from what later layers make of it",
    ),
    "miscalibrated": ("miscalibrated", "the order of examples is right, but not the predictions"),
    "erasure": (r"[Ee]ras(ing|ure)", "removing all that a linear probe could read of the label"),
    "placebo": ("placebo", "a random change of the same rank and size as the erasure"),
} | {name: (name, site.definition) for name, site in SITE_TABLE.items()}


def terms_in(*texts: str, axes: Sequence[str]) -> dict[str, str]:
    """The terms that occur in these texts, defined for a result whose axes have these names."""
    text, noun = " ".join(texts), "cell of the map" if axes[1:] else axes[0]
    return {
        term: meaning.replace("{cell}", _cell(axes)).replace("{noun}", noun)
        for term, (sign, meaning) in _TERMS.items()
        if re.search(sign, text)
    }


def _cell(axes: Sequence[str]) -> str:
    """As in "one site, in one layer, at one position of the prompt"."""
    parts = [axis for axis in axes if any(axis == site.axis for site in SITE_TABLE.values())]
    places = {"layer": "in one layer", "position": "at one position of the prompt"}
    first, *rest = [*parts, *(a for a in axes if a not in parts and not (parts and a == "site"))]
    return ", ".join([f"one {first}", *(places.get(axis, f"for one {axis}") for axis in rest)])
