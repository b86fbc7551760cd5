"""The preference loss in examples/. `tests/components/parallel/test_two_ranks.py` runs it on two ranks."""

import ast
import importlib
import math

import pytest
import torch
from safetensors.torch import load_file

import recipe_engine
from tests import preferences
from tests.helpers import assert_identical, read_jsonl


@pytest.fixture
def prefer(saved_model, tmp_path, on_device):
    def run(**more):
        settings = preferences.overrides(saved_model(), tmp_path) | on_device | more
        return recipe_engine.run(preferences.RECIPE, settings).output_dir

    return run


def weights(folder):
    return load_file(folder / "model/model.safetensors")


@pytest.mark.parametrize("size", [1, 3])
def test_it_gives_the_weights_of_a_plain_loop(prefer, saved_model, size):
    folder = prefer(**{"step_scheduler.local_batch_size": size})
    expected = preferences.plain_loop(saved_model())
    assert (expected["model.norm.weight"] - load_file(saved_model() / "model.safetensors")["model.norm.weight"]).any()
    torch.testing.assert_close(weights(folder), expected, rtol=0, atol=1e-5)
    assert read_jsonl(folder / "training.jsonl")[0]["loss"] == pytest.approx(math.log(2))


def test_swapping_both_models_and_resuming_change_nothing(prefer):
    swapped = {"swap.memory": "1TiB", "models.reference.swap.prefetch": 0, "output_dir": "swapped"}
    prefer(**swapped, **{"step_scheduler.max_steps_this_run": 1})
    assert_identical(weights(prefer(**swapped)), weights(prefer()))


def test_it_imports_only_public_names():
    for node in ast.walk(ast.parse(preferences.RECIPE.with_suffix(".py").read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("recipe_"):
            assert {name.name for name in node.names} <= set(importlib.import_module(node.module).__all__)
