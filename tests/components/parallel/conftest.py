import functools
import json

import pytest
import torch
from safetensors.torch import load_file

import recipe_engine
from tests.components.parallel.launching import outcome
from tests.helpers import read_jsonl


@pytest.fixture(scope="session")
def settings(recipe, saved_model):
    """Overrides for steps of 6, 1 and 6 examples, so that some ranks are left with none. `__` stands for a dot.

    With a large eps, AdamW's update follows the gradient's size, so a gradient that is wrong by any factor shows.
    """

    def overrides(architecture="llama", **more):
        common = {
            "model.pretrained_model_name_or_path": str(saved_model(architecture)),
            "callbacks.recorder": None,
            "dataloader.shuffle": True,
            "validation_dataset.path": str(recipe.with_name("rows.jsonl")),
            "optimizer": {"lr": 0.1, "eps": 0.1, "weight_decay": 0.1},
            "lr_scheduler": {"lr_warmup_steps": 2},
            "clip_grad_norm": {"max_norm": 6},
            "step_scheduler.global_batch_size": 6,
        }
        return common | {key.replace("__", "."): value for key, value in more.items()}

    return overrides


@pytest.fixture(scope="session")
def alone(recipe, tmp_path_factory):
    """The folder of a single process's run with these overrides, less their layout."""

    @functools.cache
    def run(text):
        return recipe_engine.run(recipe, json.loads(text) | {"output_dir": tmp_path_factory.mktemp("alone")}).output_dir

    return lambda overrides: run(json.dumps({key: item for key, item in overrides.items() if key != "distributed"}))


@pytest.fixture(scope="session")
def assert_same_result():
    def weights(folder):
        """As stock transformers sees them, since a mixture's files may have either of two forms."""
        import transformers

        if (config := folder / "model/config.json").exists():
            (name,) = json.loads(config.read_text())["architectures"]
            return getattr(transformers, name).from_pretrained(folder / "model").state_dict()
        return load_file(next(folder.glob("model/*.safetensors")))

    def check(folder, expected, tolerance=1e-5):
        if (folder.parent / "cases.json").exists():
            assert outcome(folder.parent, folder.name)["error"] is None
        torch.testing.assert_close(weights(folder), weights(expected), rtol=0, atol=tolerance)
        for log in ("training.jsonl", *(path.name for path in expected.glob("validation.jsonl"))):
            for ours, theirs in zip(read_jsonl(folder / log), read_jsonl(expected / log), strict=True):
                keys = [key for key in theirs if not key.startswith(("timestamp", "tps", "mem", "swap/", "fp16/"))]
                wanted = pytest.approx({key: theirs[key] for key in keys}, rel=10 * tolerance, abs=0)
                assert {key: ours[key] for key in keys} == wanted

    return check
