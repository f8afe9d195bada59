"""The order of declared steps."""

import pytest

from corral.domain.declarations import DeclaredWorkflow
from corral.domain.decoding import convert
from corral.workflows.building import build, problems


def declared(*steps):
    """Each step is a name, or a name and its place, as in `b after a`."""
    words = (step.split() for step in steps)
    return convert(
        {"steps": [{"name": w[0], "wait": {"secs": 0}, **dict(zip(w[1::2], w[2::2], strict=True))} for w in words]},
        DeclaredWorkflow,
    )


def order(name, *declarations):
    return " ".join(step.name for step in build(name, *declarations).steps)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (["a", "b", "c"], "a b c"),
        (["a", "b", "c before a"], "c a b"),
        (["a", "b after c", "c", "d"], "a c b d"),
        (["a", "b", "c after a"], "a b c"),
        (["a after c", "b", "c"], "b c a"),
    ],
)
def test_steps_run_as_written_unless_they_say_otherwise(steps, expected):
    assert order("own", declared(*steps)) == expected


def test_added_steps_stand_beside_the_builtin_ones_that_they_name():
    steps = declared(
        "last", "one before activate", "two before activate", "early after probe_model_info", "then after early"
    )
    assert order("register", steps) == (
        "detect_connection detect_backend probe_model_info early then expand_ranks load_tokenizer apply_policies "
        "verify one two verify_again activate last"
    )


def test_a_step_of_resume_replaces_that_of_register():
    steps = order("resume", declared("gate before activate", "tell"), declared("gate before verify"))
    assert steps.endswith("apply_policies gate verify activate tell")


def test_the_longest_workflow_is_built():
    steps = declared(*(f"s{n} after s{n + 1}" for n in range(99)), "s99")
    assert not list(problems("register", steps))
    assert order("register", steps).endswith("s2 s1 s0")
