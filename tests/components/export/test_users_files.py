"""Only what we wrote is deleted or overwritten, in model/, in an export's folder and by `report`."""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import recipe_engine
from recipe_components.export.own_files import recover_result, result_folder
from recipe_components.export.pushing import Repository
from tests.helpers import RELEASE

MINE = {
    "notes.txt": b"mine",
    ".hidden": b"mine too",
    "scores/run/a.json": b"{}",
    "templates/mine.jinja": b"in a folder of ours",
    "model_backup.safetensors": b"not weights at all",
    "link": "notes.txt",
    "linked_folder": "../elsewhere",
    "dangling": "nowhere",
}


def put(folder, files):
    """Text stands for a link."""
    for name, content in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(content) if isinstance(content, str) else path.write_bytes(content)


def held(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_symlink() or path.is_file())
    return {
        str(path.relative_to(folder)): str(path.readlink()) if path.is_symlink() else path.read_bytes()
        for path in paths
    }


def write(folder, files):
    with result_folder(Path(folder), had_result=True) as draft:
        put(draft, files | {"recipe_run.json": b'{"step": 1}'})


def test_more_steps_keep_the_users_files_and_edits_and_give_the_bytes_of_an_unbroken_run(train, cli, caplog):
    train(output_dir="run", step_scheduler__max_steps_this_run=1)
    put("run/elsewhere", {"a": b"a"})
    put("run/model", MINE | {"README.md": b"my card"})
    train(output_dir="run")
    assert "README.md was edited" in caplog.text and "kept as README.md.kept" in caplog.text
    assert "also holds model_backup.safetensors" in caplog.text
    assert held("run/model") == held(train().folder / "model") | MINE | {"README.md.kept": b"my card"}
    assert held("run/elsewhere") == {"a": b"a"}
    assert cli("verify", "run", "run/model").status == 0

    # As a kill between the two renames leaves it. The next run brings it back, even if it then fails.
    before = held("run/model")
    Path("run/model").rename("run/.model.replaced")
    with pytest.raises(RuntimeError):
        train(output_dir="run", step_scheduler__max_steps=5, callbacks__fail={"_target_": f"{__name__}.Fails"})
    assert held("run/model") == before


class Fails(recipe_engine.Callback):
    def before_step(self, run):
        raise RuntimeError("on purpose")


OLD = {"model-00001-of-00002.safetensors": b"1", "model-00002-of-00002.safetensors": b"2", "README.md": b"old"}
OLD |= {"model.safetensors.index.json": b"{}", "templates/ours.jinja": b"old", "config.json": b"same"}
NEW = {"model.safetensors": b"12", "README.md": b"new", "templates/ours.jinja": b"new", "config.json": b"same"}


def write_and_die(at):
    """In a child, which SIGKILL ends before its `at`th change to a folder. Return whether it came that far."""
    if not (child := os.fork()):
        changes = itertools.count()

        def watch(event, arguments):
            if event in ("os.rename", "os.remove", "os.rmdir") and next(changes) == at:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(watch)
            write("run/model", NEW)
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("has_list", [True, False], ids=["listed", "as the release wrote it"])
def test_a_kill_at_any_moment_loses_nothing_and_leaves_no_stale_file(has_list):
    write("whole/model", NEW)
    expected = held("whole/model") | MINE | {"README.md.kept": b"my card"}
    # With no list, a file that differs from the new one cannot be told from one that was edited.
    expected |= {} if has_list else {"templates/ours.jinja.kept": b"old"}
    for at in itertools.count():
        shutil.rmtree("run", ignore_errors=True)
        (write if has_list else put)("run/model", OLD)
        put("run/model", MINE | {"README.md": b"my card"})
        before, was_killed = held("run/model"), write_and_die(at)
        recover_result(Path("run/model"))
        assert held("run/model") in (before, expected), at
        write("run/model", NEW)
        assert held("run/model") == expected and [path.name for path in Path("run").iterdir()] == ["model"], at
        if not was_killed:
            break
    assert at > 15


def test_an_adapters_files_go_with_it_and_an_edited_one_is_put_where_no_reader_looks():
    write("model", {"adapter_model.safetensors": b"a", "adapter_config.json": b"b", "extra/a": b"c"})
    put("model", {"adapter_config.json": b"edited", "README.md": "notes.txt", "config.json/inside": b"mine"})
    Path("model/recipe_run.json").write_text(record := Path("model/recipe_run.json").read_text().replace(": 1", ": 2"))
    write("model", NEW)
    kept = {"adapter_config.json.kept": b"edited", "README.md.kept": "notes.txt", "config.json.kept/inside": b"mine"}
    write("fresh", NEW)
    assert held("model") == held("fresh") | kept | {"recipe_run.json.kept": record.encode()}
    assert not Path("model/extra").exists()
    Path("model/README.md").write_bytes(b"again")
    write("model", NEW)
    assert held("model").items() >= (kept | {"README.md.kept2": b"again"}).items()


def test_a_link_in_the_place_of_model_is_kept_and_not_written_through():
    put("archive", OLD)
    Path("model").symlink_to("archive")
    write("model", NEW)
    assert held("archive") == held("model.kept") == OLD and held("model").items() >= NEW.items()


def test_the_releases_result_keeps_the_users_files():
    shutil.copytree(RELEASE / "runs", "runs")
    mine = MINE | {"README.md": b"my card", "model.safetensors": b"merged by me", "config.json": b"{}"}
    put("runs/swapped_lora/model", mine)
    recipe_engine.run("runs/swapped_lora/recipe.yaml", {"step_scheduler.max_steps_this_run": None})
    now, mine["README.md.kept"] = held("runs/swapped_lora/model"), mine.pop("README.md")
    assert now.items() >= mine.items() and "adapter_model.safetensors.kept" not in now


def test_what_comes_into_an_exports_folder_while_it_is_written_stays():
    with result_folder(Path("ship")) as draft:
        put(draft, NEW)
        put("ship", {"model.safetensors": b"mine", "notes.txt": b"mine"})
    assert held("ship").items() >= (NEW | {"model.safetensors.kept": b"mine", "notes.txt": b"mine"}).items()


def test_a_push_leaves_out_what_the_user_has_added(hub, caplog):
    write("ship", {"config.json": b"{}", "README.md": b"card"})
    put("ship", {"private.md": b"mine", "README.md": b"my card"})
    Repository("me/mine", False).push(Path("ship"))
    assert "not uploaded: private.md." in caplog.text


def test_report_replaces_an_earlier_report_and_no_other_page(cli):
    run = RELEASE / "runs/muon"
    Path("report.html").write_text("<title>mine</title>")
    refused = cli("report", run)
    assert refused.status == 2 and "is not a report" in refused.err
    assert Path("report.html").read_text() == "<title>mine</title>"
    Path("link.html").symlink_to("page.html")
    assert cli("report", run, "--to", "page.html").status == cli("report", run, "--to", "link.html").status == 0
    assert Path("link.html").is_symlink()
