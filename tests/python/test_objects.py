"""Classes, functions and instances in place of dotted paths."""

import copy
import sys
import uuid
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from recipe_components.data import ChatDataset, Mixture
from recipe_engine import Callback, RecipeError, load_recipe, run
from recipe_engine.config.writer import to_yaml
from tests.helpers import ROOT, assert_identical, result_weights
from tests.parts import Recorder

HALFWAY = {"output_dir": "run", "step_scheduler.max_steps_this_run": 2}


def test_instances_train_as_the_targets_that_make_them_and_resume(mapping, saved_model, tokenizer, rows):
    model, recorder = AutoModelForCausalLM.from_pretrained(saved_model()), Recorder()
    before, named = copy.deepcopy(model.state_dict()), run(mapping | {"peft": {"rank": 2}})
    ready = {"model": model, "tokenizer": tokenizer, "dataset": ChatDataset(rows=rows, tokenizer=tokenizer)}
    given = mapping | ready | {"peft": {"rank": 2}, "callbacks": {"recorder": recorder}}
    assert run(given, HALFWAY).summary["resume_command"] is None
    result = run(given, {"output_dir": "run"})
    assert len(recorder.gradients) == 1
    assert_identical(result_weights("run"), result_weights(run(given).output_dir))
    torch.testing.assert_close(result_weights("run"), result_weights(named.output_dir))
    assert_identical(model.state_dict(), before)

    merged = PeftModel.from_pretrained(copy.deepcopy(model), "run/model").merge_and_unload()
    exported = AutoModelForCausalLM.from_pretrained(result.export("merged", merge=True))
    torch.testing.assert_close(exported.state_dict(), merged.state_dict())

    with torch.no_grad():
        model.model.norm.weight += 1
    with pytest.raises(RecipeError, match=r"model was .*weights.*The saved weights belong to the model as it was"):
        run(given, {"output_dir": "run", "step_scheduler.max_steps": 4})


def test_a_ready_model_brings_its_own_tokenizer(mapping, saved_model, tokenizer):
    tokenizer.save_pretrained(folder := Path("both"))
    AutoModelForCausalLM.from_pretrained(saved_model()).save_pretrained(folder)
    ready = run(mapping | {"model": AutoModelForCausalLM.from_pretrained(folder), "tokenizer": {}})
    assert ready.summary["data_hashes"] == run(mapping).summary["data_hashes"]


def test_local_classes_and_functions_run_and_the_command_line_does_what_it_can(mapping, rows, tokenizer, cli):
    seen = []

    class Notes(Callback):
        def __init__(self, describe):
            self.describe = describe

        def after_step(self, run):
            seen.append(self.describe(run.step))

    given = mapping | {
        "dataset": {"_target_": Mixture, "datasets": {"only": ChatDataset(rows=rows, tokenizer=tokenizer)}},
        "optimizer": {"_target_": lambda params, lr: torch.optim.SGD(params, lr), "lr": 0.1},
        "callbacks": {"a": {"_target_": Notes, "describe": lambda step: -step}, "b": partial(Notes, str)},
    }
    run(given, HALFWAY)
    saved = Path("run/recipe.yaml").read_text()
    assert (
        saved.startswith("# Each <python") and "<locals>.Notes>" in yaml.safe_load(saved)["callbacks"]["a"]["_target_"]
    )

    refused = cli("run/recipe.yaml")
    assert refused.status == 2
    for path in ("optimizer", "dataset.datasets.only", "callbacks.a", "callbacks.a.describe", "callbacks.b"):
        assert f" {path} was given as an object by the Python program" in refused.err
    assert cli("generate", "run", "--prompt", "Hi", "--max-new-tokens", 1).status == 0
    assert cli("export", "run", "--to", "exported").status == 0
    assert_identical(load_file("exported/model.safetensors"), result_weights("run"))

    run(given, {"output_dir": "run"})
    assert seen == [-1, "1", -2, "2", -3, "3"]
    assert_identical(result_weights("run"), result_weights(run(given).output_dir))


def test_the_command_line_refuses_a_model_that_only_the_program_had(mapping, saved_model, cli):
    run(mapping | {"model": lambda: AutoModelForCausalLM.from_pretrained(saved_model())}, HALFWAY)
    for command in (("generate", "run", "--prompt", "Hi"), ("export", "run", "--to", "out")):
        refused = cli(*command)
        assert refused.status == 2 and "model was given as an object by the Python program" in refused.err


def test_what_can_be_imported_is_saved_by_its_path(mapping):
    given = {"callbacks.own": Recorder, "optimizer._target_": torch.optim.SGD, "dataloader.collate_fn": copy.copy}
    recipe = load_recipe(mapping, given)
    saved = yaml.safe_load(to_yaml(recipe))
    assert not recipe.objects and saved["callbacks"]["own"] == {"_target_": "tests.parts.Recorder"}
    assert saved["import_paths"] == [str(ROOT)]
    assert saved["dataloader"]["collate_fn"] == {"_target_": "copy.copy", "_partial_": True}


def test_a_run_that_saved_a_class_of_the_main_program_by_name_resumes_with_the_class(mapping, monkeypatch):
    own = type("Own", (torch.optim.SGD,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Own", own, raising=False)
    run(mapping, HALFWAY | {"optimizer._target_": "__main__.Own"})
    assert run(mapping, {"output_dir": "run", "optimizer._target_": own}).summary["step"] == 3


def test_an_override_replaces_a_lambda_of_the_same_name(mapping):
    first, second = (lambda params: None for _ in range(2))
    recipe = load_recipe(mapping | {"optimizer": {"_target_": first}}, {"optimizer._target_": second})
    assert recipe.specs["optimizer"].target is second


def test_an_object_that_has_a_text_gives_that_to_an_option_for_text(mapping):
    recipe = load_recipe(mapping, {"model.revision": uuid.UUID(int=1), "seed": np.int64(3)})
    assert (recipe.specs["model"].options["revision"], recipe.seed) == ("00000000-0000-0000-0000-000000000001", 3)


def test_a_mapping_may_have_a_base_dotted_keys_and_references():
    recipe = load_recipe({"_base_": "smoke/full", "seed": 3, "peft.rank": "${seed}"})
    assert recipe.specs["peft"].options["rank"] == 3 and "dataset" in recipe.specs


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "made from the run's own `params`, so it cannot be an"),
        ({"callbacks.own": object()}, "cannot be object, which has no on_start"),
        ({"callbacks.own": {"_target_": Recorder(), "every": 2}}, "callbacks.own.every is not an option"),
        ({"dataset.max_length": object()}, "max_length takes plain values, and not the instance of builtins.object"),
        ({"seed": lambda: 1}, "seed takes plain values"),
    ],
)
def test_an_object_where_it_cannot_work_is_refused(overrides, message, mapping):
    with pytest.raises(RecipeError, match=message):
        load_recipe(mapping, overrides)
