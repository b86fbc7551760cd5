"""What a release offered is still there. The files in `RELEASE` were written by that release, and never change."""

import json

import pytest

import recipe_engine
from tests.helpers import EVERY_DIAGNOSTIC, RELEASE
from tests.releases.surface import describe_surface, logged_keys, losses_from

# The smoke recipes are held to their keys where they are run. These give the keys that none of them logs.
FURTHER_RUNS = {
    "experts": {"model.config": {"model_type": "mixtral", "num_local_experts": 4}, "objective.aux_loss_coef": 0.01},
    "non_finite": {"objective": {"_target_": "tests.parts.Scripted", "spoilt": [2]}},
    "diagnostics": {"callbacks": EVERY_DIAGNOSTIC},
}


def test_every_released_name_option_command_flag_and_slot_is_still_there():
    released = json.loads((RELEASE / "surface.json").read_bytes())
    # The size changes only memory, speed and rounding. Stored runs keep theirs, as does all that depends on it.
    new_default = "/exports/recipe_components.schedule.StepScheduler/options/local_batch_size was 1 and is 'auto'"
    assert list(losses_from(released, describe_surface())) == [new_default]


@pytest.mark.parametrize("name", FURTHER_RUNS)
def test_every_released_key_is_still_logged(name):
    folder = recipe_engine.run("smoke/full", FURTHER_RUNS[name] | {"device": "cpu"}).output_dir
    released = json.loads((RELEASE / "logged_keys.json").read_bytes())[name]
    assert list(losses_from(released, logged_keys(folder))) == []


@pytest.mark.parametrize(
    ("now", "found"),
    [
        ({"options": {"a": "1", "b": "2", "c": "3"}, "order": "a b c ", "keys": ["x", "y"]}, []),
        ({"options": {"a": "1"}, "order": "a b ", "keys": ["x"]}, ["/options/b is gone"]),
        ({"options": {"a": "1", "b": "5"}, "order": "a b ", "keys": ["x"]}, ["/options/b was 2 and is 5"]),
        ({"options": {"a": "1", "b": "2"}, "order": "b a ", "keys": ["x"]}, ["/order was a b  and is b a "]),
        ({"options": {"a": "1", "b": "2"}, "order": "a b ", "keys": []}, ["/keys/x is gone"]),
        (
            {"options": {"a": "1", "b": "2", "c": "required"}, "order": "a b c ", "keys": ["x"]},
            ["/options/c is new and has no default"],
        ),
    ],
)
def test_the_comparison_lets_additions_through_and_nothing_else(now, found):
    assert list(losses_from({"options": {"a": "1", "b": "2"}, "order": "a b ", "keys": ["x"]}, now)) == found


def test_a_required_option_may_gain_a_default_and_not_the_other_way_round():
    assert list(losses_from({"options": {"a": "required"}}, {"options": {"a": "None"}})) == []
    assert list(losses_from({"options": {"a": "None"}}, {"options": {"a": "required"}})) != []
