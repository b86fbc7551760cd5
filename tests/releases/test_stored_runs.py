"""Runs that a release stopped halfway. They stand for the runs that users have, so they are never written again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import recipe_engine
from recipe_components.checkpoint import export_checkpoint
from tests.helpers import RELEASE, assert_identical, read_jsonl

KINDS = ["swapped_lora", "muon", "diffusion", "mixture", "wrapper"]


@pytest.fixture(autouse=True)
def copied_runs(in_empty_folder, request):
    """The mixture has QLoRA with whole experts and an adapted router. The wrapper has no expert adapted."""
    shutil.copytree(RELEASE / "runs", "runs")
    if "wrapper" in request.node.name:
        request.getfixturevalue("hub").publish("example/wrapper", Path("runs/wrapper_base"))


def weights_in(folder):
    (path,) = Path(folder).rglob("*.safetensors")
    return load_file(path)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_run_resumes_to_the_weights_of_the_releases_unbroken_run(kind):
    result = recipe_engine.run(f"runs/{kind}/recipe.yaml", {"step_scheduler.max_steps_this_run": None})
    assert result.summary["status"] == "finished"
    losses = [line["loss"] for line in read_jsonl(f"runs/{kind}/training.jsonl")]
    assert losses == pytest.approx(json.loads(Path(f"runs/{kind}_unbroken.json").read_bytes()), rel=1e-5)
    expected = load_file(f"runs/{kind}_unbroken.safetensors")
    torch.testing.assert_close(weights_in(f"runs/{kind}/model"), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_checkpoint_exports_to_the_files_that_the_release_wrote(kind):
    export_checkpoint(f"runs/{kind}", "exported")
    assert_identical(weights_in("exported"), weights_in(f"runs/{kind}/model"))


@pytest.mark.parametrize("kind", ["swapped_lora", "muon"])
@pytest.mark.parametrize("source", [[], ["--step", "2"]], ids=["result", "checkpoint"])
def test_a_stored_run_replies_as_it_did_in_the_release(cli, kind, source):
    reply = cli("generate", f"runs/{kind}", "--prompt", "lights off", "--max-new-tokens", 6, *source)
    assert reply.out == json.loads(Path("runs/replies.json").read_bytes())[kind]


def test_a_run_whose_tokens_were_wrong_says_so_and_goes_on_only_with_the_flag(cli):
    """The release taught a reply with `loss: false`, and a row with `label: false`."""
    run = Path("runs/wrong_tokens")
    command = [run / "recipe.yaml", "step_scheduler.max_steps_this_run=1"]
    assert "marked_rows.jsonl:3: the row has `label: false`" in cli(*command).err
    refused = cli(*command, "dataset.on_bad_row=skip")
    assert refused.status == 2 and "the wrong tokens" in refused.err and "--accept_corrected_data true" in refused.err
    accepted = cli(*command, "dataset.on_bad_row=skip", "--accept_corrected_data", "true")
    assert accepted.status == 0 and "goes on with corrected examples" in accepted.err
    lines = read_jsonl(run / "training.jsonl")
    wrong, right = ("No.", "Done.", "Added.", "Never."), ("Done.", "Added.")
    counts = [sum(len(reply) + 1 for reply in replies) for replies in (wrong, wrong, right)]
    assert [(line["step"], line["num_label_tokens"]) for line in lines] == list(enumerate(counts, 1))

    # From here on the run is held to its new examples, with the flag or without.
    rows = Path("runs/marked_rows.jsonl")
    rows.write_text((original := rows.read_text()).replace("milk", "silk"))
    assert "Restore the data" in cli(*command, "--accept_corrected_data", "true").err
    rows.write_text(original)
    assert cli(*command).status == 0 and read_jsonl(run / "training.jsonl")[-1]["step"] == 4


def test_a_run_that_starts_from_the_releases_checkpoint_keeps_its_targets():
    settings = {"output_dir": "next", "checkpoint": {"restore_from": "runs/mixture", "restore": "weights"}}
    recipe_engine.run("runs/mixture/recipe.yaml", settings)
    export_checkpoint("next", "exported")
    assert weights_in("exported").keys() == weights_in("runs/mixture/model").keys()


def test_the_releases_adapter_for_a_wrapper_goes_on_in_the_wrappers_own_class():
    rows = {"validation_dataset.path": "runs/rows.jsonl"}
    earlier = {"checkpoint": {"restore_from": "runs/wrapper", "restore": "weights"}}
    for folder, start in (("old", earlier), ("new", {"peft.adapter_path": "runs/wrapper/model"})):
        recipe_engine.run("runs/wrapper/recipe.yaml", {"output_dir": folder, **rows, **start})
    old, new = (read_jsonl(f"{folder}/validation.jsonl")[0]["val_loss"] for folder in ("old", "new"))
    assert new == pytest.approx(old, rel=1e-6)
    assert all(".model.language_model.layers." in name for name in weights_in("new/model"))
