"""A run goes on after its folder was moved, lost a file, or had its recipe edited."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from recipe_engine import RecipeError
from recipe_engine.run_records import RECIPE_AS_RUN
from tests.helpers import assert_identical, assert_same_run, folder_contents, kept_steps, read_jsonl
from tests.parts import Recorder

STOPPED = {"output_dir": "run", "step_scheduler__max_steps_this_run": 2}


def result_of(folder):
    return load_file(next(Path(folder, "model").glob("*.safetensors")))


def edit_recipe(slot, **changes):
    document = yaml.safe_load(Path("run/recipe.yaml").read_text())
    (document[slot] if slot else document).update(changes)
    Path("run/recipe.yaml").write_text(yaml.safe_dump(document))


@pytest.fixture
def project(saved_model, tokenizer, recipe):
    """A folder with a base that has a tokenizer, data, and a recipe that names both by relative paths."""
    tokenizer.save_pretrained(shutil.copytree(saved_model(), "project/base"))
    Path("project/base/LICENSE").write_text("terms")
    shutil.copy(recipe.with_name("rows.jsonl"), "project")
    own = {"model": {"pretrained_model_name_or_path": "base"}, "tokenizer": {}, "dataset": {"path": "rows.jsonl"}}
    Path("project/my.yaml").write_text(yaml.safe_dump(yaml.safe_load(recipe.read_text()) | own))
    return "project/my.yaml"


@pytest.mark.parametrize("has_copy", [True, False], ids=["saved now", "saved by release 0.1.0"])
def test_an_edit_to_a_runs_own_recipe_counts_as_an_override_would(train, cli, has_copy):
    train(output_dir="run")
    if not has_copy:
        Path("run", RECIPE_AS_RUN).unlink()
    edit_recipe("step_scheduler", global_batch_size=2)
    refused = cli("run/recipe.yaml")
    assert refused.status == 2 and "global_batch_size was 4 and is now 2" in refused.err
    edit_recipe("step_scheduler", global_batch_size=4)
    edit_recipe("optimizer", lr=0.5)
    assert "no step would use that" in cli("run/recipe.yaml").err
    edit_recipe("step_scheduler", max_steps=4)
    assert "optimizer.lr was 0.01 and is now 0.5" in cli("run/recipe.yaml").err
    assert [line["lr"] for line in read_jsonl("run/training.jsonl")] == [0.01, 0.01, 0.01, 0.5]
    assert "already finished" in cli("run/recipe.yaml").err


def test_an_edit_that_the_original_command_passes_over_is_reported_and_kept(train, caplog):
    train(**STOPPED)
    edit_recipe("optimizer", lr=0.5)
    assert train(output_dir="run").training[-1]["lr"] == 0.01 and "recipe.yaml was edited, but" in caplog.text
    assert "lr: 0.5" in Path("run/recipe.yaml.kept").read_text()


def test_an_edited_output_dir_starts_a_run_there(train, cli):
    train(output_dir="run")
    edit_recipe(None, output_dir="other")
    before = folder_contents(Path("run"))
    assert "Finished 3 steps" in cli("run/recipe.yaml").out
    assert kept_steps("other") == [3] and folder_contents(Path("run")) == before


def test_an_edit_that_would_change_an_export_is_warned_of(train, cli):
    train(output_dir="run", peft__alpha=8)
    assert "edited" not in cli("export", "run", "--to", "first").err
    edit_recipe("peft", alpha=16)
    assert "edited after the run: peft.alpha was 8 and is now 16" in cli("export", "run", "--to", "second").err


@pytest.mark.parametrize("loss", ["summary.json", "recipe.yaml", RECIPE_AS_RUN])
@pytest.mark.parametrize("is_emptied", [False, True], ids=["deleted", "emptied"])
def test_a_run_that_has_lost_a_record_goes_on(long_run, loss, is_emptied):
    long_run(**STOPPED)
    Path("run", loss).write_text("") if is_emptied else Path("run", loss).unlink()
    with pytest.raises(RecipeError, match="seed was 42"):
        long_run(output_dir="run", seed=1)
    resumed = long_run(output_dir="run")
    assert len(resumed.gradients) == 4
    assert_same_run(resumed, long_run())


def test_a_run_with_no_summary_is_still_prompted_and_exported(train, cli):
    train(output_dir="run")
    Path("run/summary.json").unlink()
    assert cli("generate", "run", "--prompt", "a", "--max-new-tokens", "1").status == 0
    assert cli("export", "run", "--to", "out").status == 0
    assert_identical(load_file("out/model.safetensors"), result_of("run"))


def test_a_finished_run_with_no_result_writes_it_again(train):
    first = train(output_dir="run")
    before = Path("run/model").rename("before")
    again = train(output_dir="run")
    assert not again.gradients and again.training == first.training and again.summary == first.summary
    assert all(path.read_bytes() == Path("run/model", path.name).read_bytes() for path in before.iterdir())


def test_a_run_that_was_moved_goes_on_where_it_is_now(train, cli, tmp_path):
    train(**STOPPED, dataset__cache_dir=tmp_path / "run/.cache")
    Path("run").rename("moved")
    Path("moved/summary.json").unlink()
    resumed = cli("moved/recipe.yaml")
    assert "The result is in moved/model" in resumed.out and "warning" not in resumed.err and not Path("run").exists()
    assert_identical(result_of("moved"), train().weights)


@pytest.mark.parametrize("words", [["moved/run/recipe.yaml"], ["moved/my.yaml", "output_dir=moved/run"]], ids=str)
def test_a_project_that_was_moved_goes_on_unless_its_base_or_data_is_another(cli, project, words):
    assert cli(project, "peft=true", "output_dir=unbroken").status == 0
    assert cli(project, "peft=true", "output_dir=project/run", "step_scheduler.max_steps_this_run=2").status == 0
    Path("project").rename("moved")
    for path, old, new, cause in [
        (Path("moved/base/config.json"), "silu", "gelu", "have changed since"),
        (Path("moved/rows.jsonl"), "times", "by", "its examples are not those"),
    ]:
        path.write_text((original := path.read_text()).replace(old, new))
        assert cause in cli(*words, "peft=true").err
        path.write_text(original)
    assert "Finished 3 steps" in cli(*words, "peft=true").out
    assert_identical(result_of("moved/run"), result_of("unbroken"))


def test_data_that_was_moved_alone_can_be_named_in_its_new_place(cli, project):
    cli(project, "output_dir=run", "step_scheduler.max_steps_this_run=2")
    Path("project/rows.jsonl").rename("elsewhere.jsonl")
    assert "Finished 3 steps" in cli("run/recipe.yaml", "dataset.path=elsewhere.jsonl").out


@pytest.mark.parametrize("kept", ["base_config", "model"], ids=["killed before a result", "saved by release 0.1.0"])
def test_full_fine_tuning_goes_on_and_is_exported_with_its_base_deleted(cli, project, hub, kept):
    assert cli(project, "output_dir=unbroken").status == 0
    assert cli(project, "output_dir=run", "step_scheduler.max_steps_this_run=2").status == 0
    for name in ("project/base", *{"run/base_config", "run/model"} - {f"run/{kept}"}):
        shutil.rmtree(name)
    assert cli("generate", "run", "--step", "2", "--prompt", "a", "--max-new-tokens", "1").status == 0
    assert cli("run/recipe.yaml", "output_dir=heir", "checkpoint.restore_from=run").status == 0
    resumed = cli(project, "output_dir=run")
    assert "The base model is gone" in resumed.err and "Finished 3 steps" in resumed.out
    assert "already finished" in cli("run/recipe.yaml").err
    assert cli("export", "run", "--to", "out").status == 0 and Path("out/LICENSE").read_text() == "terms"
    for folder in ("run/model", "heir/model", "out"):
        assert_identical(dict(AutoModelForCausalLM.from_pretrained(folder).named_parameters()), result_of("unbroken"))
    assert cli("generate", "run", "--base", "--prompt", "a").status == 2


@pytest.mark.parametrize("change", ["peft=true", "transforms.freeze.patterns=[embed_tokens]"])
def test_a_run_with_frozen_weights_still_needs_its_base(cli, project, hub, change):
    cli(project, change, "output_dir=run", "step_scheduler.max_steps_this_run=2")
    shutil.rmtree("project/base")
    refused = cli(project, change, "output_dir=run")
    assert refused.status == 2 and str(Path("project/base").resolve()) in refused.err and kept_steps("run") == [2]


def test_the_closing_line_after_a_resume_begins_with_the_runs_first_loss(long_run, cli):
    long_run(**STOPPED)
    closing = cli("run/recipe.yaml", "step_scheduler.max_steps_this_run=null").out
    first, *_, last = (line["val_loss"] for line in read_jsonl("run/validation.jsonl"))
    assert f"validation loss: {first:.4f} -> {last:.4f}" in closing


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, [3, 11]),
        ({"checkpoint__keep_last": 4}, [5, 7, 9, 11]),
        ({"step_scheduler__ckpt_every_minutes": 50}, [3, 6, 9, 11]),
        ({"step_scheduler__ckpt_every_steps": 8}, [3, 8, 11]),
    ],
    ids=str,
)
def test_with_no_interval_a_run_saves_every_half_hour_and_keeps_the_newest(train, monkeypatch, settings, kept):
    """A step takes 20 minutes, and the user asks for a checkpoint at the third."""
    clock, saved = [0], []

    def before_step(_, run):
        clock.append(1200 * run.step)
        if run.step == 3:
            Path("run/SAVE").touch()

    monkeypatch.setattr(Recorder, "before_step", before_step)
    monkeypatch.setattr(Recorder, "before_save", lambda _, run: saved.append(run.step), raising=False)
    monkeypatch.setattr("recipe_components.schedule.steps.monotonic", lambda: clock[-1])
    train(output_dir="run", step_scheduler__max_steps=11, **settings)
    assert kept_steps("run") == kept and (settings or saved == [2, 3, 5, 7, 9, 11])


@pytest.mark.parametrize(("room", "saved"), [(1.5, [3]), (2.5, [1, 2, 3])])
def test_a_half_hourly_checkpoint_never_takes_the_room_of_the_last(train, monkeypatch, caplog, room, saved):
    def used(folder):
        return sum(path.stat().st_size for path in Path(folder).glob("checkpoints/*/*.safetensors"))

    disk, seen = room * used(train().folder), set()
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=disk - used(folder)))
    monkeypatch.setattr("recipe_components.schedule.steps.DEFAULT_MINUTES", 0)
    monkeypatch.setattr(Recorder, "before_step", lambda *_: seen.update(kept_steps("run")))
    train(output_dir="run")
    assert sorted(seen) + kept_steps("run") == saved and ("no room" in caplog.text) == (room < 2)


def test_a_users_files_among_the_logs_and_in_a_pruned_checkpoint_are_kept(long_run):
    long_run(**STOPPED, checkpoint__keep_last=1)
    mine = json.dumps({"step": 9, "prediction": "a"}) + "\n"
    Path("run/validation_predictions.jsonl").write_text(mine)
    Path("run/checkpoints/step_000002/notes.txt").write_text("good")
    long_run(output_dir="run", checkpoint__keep_last=1)
    assert kept_steps("run") == [6] and Path("run/validation_predictions.jsonl").read_text() == mine
    assert Path("run/checkpoints/kept_from_step_000002/notes.txt").read_text() == "good"


@pytest.mark.parametrize(
    ("words", "key"),
    [
        ("checkpoint=null step_scheduler.ckpt_every_steps=2", "step_scheduler.ckpt_every_steps"),
        ("checkpoint=null step_scheduler.ckpt_every_minutes=2", "step_scheduler.ckpt_every_minutes"),
        ("step_scheduler.val_every_steps=2", "step_scheduler.val_every_steps"),
        ("checkpoint.remote_options.anon=true", "checkpoint.remote_options"),
        ("checkpoint.remote_retries=1", "checkpoint.remote_retries"),
    ],
)
def test_an_interval_or_an_option_that_nothing_uses_is_reported(cli, recipe, words, key):
    result = cli("check", recipe, *words.split())
    assert result.status == 0 and f"{key} has no effect" in result.err
