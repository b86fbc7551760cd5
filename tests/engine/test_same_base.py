import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from recipe_components.models.identity import fingerprint
from recipe_engine import RecipeError
from tests.helpers import assert_identical, edit_json, folder_contents

STOPPED = {"peft": True, "output_dir": "run", "step_scheduler__max_steps_this_run": 2}


def retrain(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.2.mlp.up_proj.weight"] *= 1.5
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def base(saved_model, tmp_path):
    return shutil.copytree(saved_model(), tmp_path / "base")


@pytest.mark.parametrize("change", [retrain, lambda base: edit_json(base / "config.json", rms_norm_eps=0.1)])
def test_a_folder_that_has_changed_is_refused_until_that_is_accepted(train, cli, base, caplog, change):
    model = {"model__pretrained_model_name_or_path": base}
    train(**model, **STOPPED)
    shutil.copytree("run/model", "adapter")
    change(base)
    before = folder_contents(Path("run"))
    for settings in (STOPPED, {"peft": True, "checkpoint__restore_from": str(Path("run").resolve())}):
        with pytest.raises(RecipeError, match=r"(?s)have changed since .* add --accept_changed_base true"):
            train(**model, **settings)
    assert folder_contents(Path("run")) == before
    asking = "--prompt a --max-new-tokens 1"
    for words in (
        f"generate run {asking}",
        f"generate adapter {asking}",
        "export run --to out --merge",
        "verify run out",
    ):
        refused, accepted = cli(*words.split()), cli(*words.split(), "--accept-changed-base")
        assert refused.status == 2 and "--accept-changed-base" in refused.err
        assert accepted.status == 0 and "have changed since" in accepted.err
    assert train(**model, **STOPPED, accept_changed_base=True).summary["status"] == "finished"
    assert cli("generate", "run", *asking.split()).status == 0


def test_a_run_stays_on_its_commit_when_the_branch_moves(train, cli, hub, base, caplog):
    commit, model = (
        hub.publish("team/base", base, LICENSE=b"terms"),
        {"model__pretrained_model_name_or_path": "team/base"},
    )
    unbroken = train(**model, peft=True)
    train(**model, **STOPPED)
    assert cli("export", unbroken.folder, "--to", "before", "--merge").status == 0
    hub.publish("team/base", retrain(base))
    shutil.rmtree("hub")
    assert_identical(
        train(**model, peft=True, checkpoint__restore_from=str(Path("run").resolve())).weights, unbroken.weights
    )
    assert_identical(train(**model, **STOPPED).weights, unbroken.weights)
    assert json.loads(Path("run/model/adapter_config.json").read_text())["revision"] == commit
    assert cli("export", "run", "--to", "adapter").status == 0
    assert json.loads(Path("adapter/adapter_config.json").read_text())["revision"] == commit
    assert cli("export", "run", "--to", "after", "--merge").status == 0
    assert_identical(load_file("after/model.safetensors"), load_file("before/model.safetensors"))
    assert Path("after/LICENSE").read_text() == "terms"
    continued = train(**model, peft__adapter_path=str(Path("run/model").resolve()))
    assert continued.summary["bases"]["model"]["commit"] != commit
    assert f"at commit {commit}, and this run has another" in caplog.text


def test_a_fingerprint_is_of_the_values_and_not_of_the_files(saved_model, base):
    def of(folder):
        return fingerprint(sorted(folder.glob("*.safetensors")), [folder / "config.json"])

    assert of(base) == of(saved_model(shard_size="50KB")) != of(retrain(base))
