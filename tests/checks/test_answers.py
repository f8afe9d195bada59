"""Holding one worker's answer against another's."""

import pytest

from corral.checks.answers import Answer, Choice, difference, read_answer


def answer(*steps):
    """Each step has the logprobs of its tokens, and the likeliest is chosen."""
    choices = [Choice(max(step, key=step.get), step) for step in steps]
    return Answer("".join(choice.token for choice in choices), len(choices), choices)


SURE = {"a": -0.1, "b": -3.0}


@pytest.mark.parametrize(
    ("ours", "theirs", "agree"),
    [
        (answer(SURE, SURE), answer({"a": -0.2, "b": -2.7}, SURE), True),
        # Other hardware may break a near tie the other way, and all that follows differs then.
        (answer({"a": -0.68, "b": -0.7}, SURE), answer({"a": -0.71, "b": -0.67}, {"z": -0.1}), True),
        (answer(SURE), answer({"a": -3.0, "b": -0.1}), False),
        (answer(SURE), answer({"x": -0.1, "y": -3.0}), False),
        (answer(SURE, SURE), answer(SURE, {"a": -1.5, "b": -1.6}), False),
        (answer(SURE, SURE), answer(SURE), False),
        (answer(SURE, {"a": -0.7}), answer(SURE), True),
        (answer(SURE, {"": -0.1}), answer(SURE), True),  # only one of the engines lists its end token
        (Answer("One, two, three, four"), Answer("One, two, three and 4"), True),
        (Answer("One, two, three, four"), Answer("One!!!!!!!!!!!!!!!!!!"), False),
        (Answer("One, two, three, four"), Answer("", tokens=1), False),
        (Answer(embedding=[1, 0.5]), Answer(embedding=[1.01, 0.49]), True),
        (Answer(embedding=[1, 0.5]), Answer(embedding=[0.5, 1]), False),
        (Answer(embedding=[1, 0.5]), Answer(embedding=[1, 0.5, 0]), False),
    ],
)
def test_answers_agree_within_what_hardware_explains(ours, theirs, agree):
    assert (difference(ours, theirs, 0.5) is None, difference(theirs, ours, 0.5) is None) == (agree, agree)


@pytest.mark.parametrize("body", [b"", b"<html>", b"{}", b'{"choices": []}', b'{"choices": [1]}', b"[" * 100_000])
def test_what_is_no_answer_is_not_read_as_one(body):
    assert read_answer(body) is None
