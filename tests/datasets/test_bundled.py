from collections import Counter

import numpy as np
import pytest
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, StratifiedKFold, cross_val_predict

import mechprobe as mp
from mechprobe.cli import main
from mechprobe.datasets.bundled import bundled_facts
from mechprobe.generation.filtering import check_claims
from mechprobe.tasks import audit, irrelevant_passages
from mechprobe.tasks.matching import mentions


def bag_of_words_bits(task, grouped):
    """Held-out bits of scikit-learn's probe, at the best of several penalties."""
    x = CountVectorizer().fit_transform(task.evidence).toarray()
    folds = GroupKFold(5) if grouped else StratifiedKFold(5, shuffle=True, random_state=0)
    splits = list(folds.split(x, task.labels, task.groups if grouped else None))
    probes = [LogisticRegression(C=c, max_iter=500) for c in (0.01, 1, 100)]
    guesses = [
        cross_val_predict(p, x, task.labels, cv=splits, method="predict_proba") for p in probes
    ]
    loss = min(log_loss(task.labels, guess) for guess in guesses)
    return np.log2(len(set(task.labels))) - loss / np.log(2)


@pytest.mark.parametrize("grouped", [True, False])
def test_a_bag_of_words_cannot_solve_binding(grouped):
    assert bag_of_words_bits(mp.read_tasks("binding")[0], grouped) < 0.1


def test_the_same_bag_of_words_solves_passwords():
    assert bag_of_words_bits(mp.read_tasks("passwords")[0], grouped=True) > 1.5


def test_binding_names_everyone_and_the_order_of_mention_says_nothing():
    (task,) = mp.read_tasks("binding")
    names = sorted(set(task.labels))
    assert all(passage.count(name) == 1 for passage in task.evidence for name in names)
    orders = [tuple(sorted(names, key=passage.index)) for passage in task.evidence]
    counts = Counter(zip(orders, task.labels, strict=True))
    assert all(len({counts[order, name] for name in names}) == 1 for order in orders)


@pytest.mark.parametrize("name", ["passwords", "binding", "facts"])
def test_bundled_tasks_are_sound_and_marked(name, tmp_path):
    tasks = mp.read_tasks(name)
    assert [warning for task in tasks for warning in audit(task)] == []
    assert "model-written" in tasks[0].source
    assert main(["convert", name, "--out", str(tmp_path / "a.csv")]) == 0
    assert mp.read_tasks(tmp_path / "a.csv") == tasks
    assert "model-written" in (tmp_path / "a.csv").read_text(encoding="utf-8")


def test_there_are_fifty_facts_over_varied_relations():
    facts = bundled_facts()
    assert len(facts) == 50 and facts[0].question == "What is Mike Flanagan's occupation?"
    assert len({fact.entities[1] for fact in facts}) >= 20
    for fact in facts:
        check_claims(fact)
        factual, rival = fact.claims
        assert fact.truth == factual.answer and len(fact.entities) == 2
        assert not mentions(rival.text, factual.answer) and not mentions(factual.text, rival.answer)


def test_irrelevant_passages_name_no_bundled_subject_or_candidate():
    passages = irrelevant_passages()
    words = [fact.entities[0] for fact in bundled_facts()] + ["password", "key"]
    words += mp.read_tasks("binding")[0].labels
    assert len(set(passages)) >= 20 and not mentions(" ".join(passages), words)


def test_a_file_comes_before_a_bundled_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "binding").write_text("question,evidence,label\nMine?,e,l\n")
    assert mp.read_tasks("binding")[0].question == "Mine?"


@pytest.mark.parametrize("given", [{"questions": ["Why?"]}, {"answers": ["a", "b", "c", "d"]}])
def test_a_bundled_task_takes_no_questions_or_answers(given):
    with pytest.raises(mp.MechprobeError, match="only given for a folder"):
        mp.read_tasks("passwords", **given)
