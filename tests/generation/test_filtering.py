import pytest

from mechprobe.datasets.facts import Claim, Fact
from mechprobe.generation.filtering import ReplyFilter, passage_in
from mechprobe.generation.requests import Reply

YES = Claim("memory", "The actress speaks fluent Arabic.", ("True", "Yes"))
NO = Claim("counter", "The actress does not speak fluent Arabic.", ("False", "No"))
CITY = Claim("factual", "The capital of Mexico is Mexico City.", ("Mexico City", "Mexico"))
PUEBLA = Claim("counterfactual", "The capital of Mexico is Puebla.", ("Puebla",))


def fault(claims, text, **options):
    screen = ReplyFilter(Fact("f", "Q?", claims), **options)
    return screen.fault(claims[0], Reply(text, "finished", "w"))


@pytest.mark.parametrize(
    ("text", "states"),
    [
        ("She is not shy. The actress spoke of it, speaking Arabic fluently.", YES),
        ("She has gifts. The actress doesn’t speak fluent Arabic.", NO),
        ("The actress is a fluent English speaker.", None),
        ("True.", None),
        ("The actress speaks fluent Arabic. The actress cannot speak fluent Arabic.", None),
        ("An actress came. He speaks. Fluent water. Arabic coffee.", None),
    ],
)
def test_a_verdict_is_judged_by_the_claims_words_and_their_negation(text, states):
    for claims in ((YES, NO), (NO, YES)):
        assert fault(claims, text) == (None if claims[0] == states else "claim not stated")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Puebla is the seat of Mexico's government.", None),
        ('"I cannot wait to see Puebla, the capital," she said.', None),
        ("It is Mexico City, not Puebla.", "names a rival answer"),
        ("This statement is false: Puebla is a state.", "refused"),
        ("As an AI, I must say that Puebla is not it.", "refused"),
        ("<think>Puebla?</think> ...", "only reasoning"),
        ("...", "empty"),
    ],
)
def test_a_named_answer_must_stand_without_its_rival(text, expected):
    assert fault((PUEBLA, CITY), text) == expected


def test_unstated_claims_can_be_kept():
    assert fault((YES, NO), "She grew up in Cairo.", keep_unstated=True) is None


def test_only_the_passage_is_taken_from_a_reply():
    reply = Reply("<think>Hm.</think>\nHere’s a report:\r\n\r\nOne.\r\nTwo \ud83d", "finished", "")
    assert passage_in(reply) == "One.\nTwo ?"
