"""The page of `recipe-run report`, in a real browser."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image
from playwright.sync_api import sync_playwright

from recipe_components.diffusion.media import write_media
from tests.helpers import write_jsonl

MARKUP = "<b>a&amp;b<img src=x onerror=alert(1)>%{y}"
SCRIPT = "</script><script>alert(2)</script>{{ 1 + 1 }}"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def report(browser, cli):
    """Opens the report of some runs. It must ask for nothing, and cause no error and no dialog."""
    context, trouble = browser.new_context(offline=True), []

    def show(*runs):
        assert cli("report", *runs).status == 0
        page, url = context.new_page(), Path("report.html").resolve().as_uri()
        page.on("request", lambda asked: asked.url.startswith((url, "data:")) or trouble.append(asked.url))
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.goto(url)
        return page

    yield show
    context.close()
    assert not trouble


def curves(page, name):
    """What plotly holds of each line that it has drawn."""
    plot = page.locator(f'[data-name="{name}"] .plot')
    traces = plot.evaluate("plot => plot.data")
    assert plot.locator(".scatterlayer .trace").count() == len(traces)
    return [list(zip(trace["x"], trace["y"], strict=True)) for trace in traces]


def rows(page, table):
    return [row.locator("th, td").all_inner_texts() for row in page.locator(f"#{table} tbody tr").all()]


def write_run(folder, losses=(3.0, 2.0), status="running", **recipe):
    (folder := Path(folder)).mkdir(parents=True)
    (folder / "summary.json").write_text(json.dumps({"status": status, "step": 0, "reason": recipe.get("note")}))
    (folder / "recipe.yaml").write_text(yaml.safe_dump({"seed": 1, **recipe}))
    write_jsonl(folder / "training.jsonl", [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)])
    return folder


def test_two_runs_of_one_name_show_their_logs_and_how_they_differ(report, train, recipe):
    shared = {"validation_dataset__path": recipe.with_name("rows.jsonl")}
    swapped = train(output_dir="a/run", swap={"prefetch": 1}, peft={"rank": 2}, **shared)
    stopped = train(output_dir="b/run", peft={"rank": 4}, step_scheduler__max_steps_this_run=2, **shared)
    page = report("a/run", "b/run", "b/../b/run")
    for split, names in (("training", ("loss", "lr", "grad_norm", "tps", "mem")), ("validation", ("val_loss",))):
        for name in names:
            logged = [[(line["step"], line[name]) for line in getattr(run, split)] for run in (swapped, stopped)]
            assert curves(page, name) == logged
    assert curves(page, "swap/stall_s") == [[(line["step"], line["swap/stall_s"]) for line in swapped.training]]
    assert page.locator('[data-name="loss"] .legendtext').all_text_contents() == ["a/run", "b/run"]
    overview = [(name, status.split()[0], step) for name, status, step, *_ in rows(page, "overview")]
    assert overview == [("a/run", "finished", "3"), ("b/run", "stopped", "2")]
    assert rows(page, "differences") == [
        ["peft.rank", "2", "4"],
        ["step_scheduler.max_steps_this_run", "not set", "2"],
        ["swap._target_", "recipe_components.swap.LayerSwap", "not set"],
        ["swap.prefetch", "1", "not set"],
    ]
    page.locator('[data-name="loss"] input').check()
    assert page.locator('[data-name="loss"] .plot').evaluate("plot => plot.layout.yaxis.type") == "log"


def test_runs_under_way_are_shown_as_far_as_they_have_come(report):
    with (write_run("torn", [3.0, None, 2.5]) / "training.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    (write_run("begun") / "training.jsonl").unlink()
    write_run("diverged", [None, None])
    page = report("torn", "begun", "diverged")
    line, crosses, *_ = curves(page, "loss")
    assert (line, crosses) == ([(1, 3.0), (2, None), (3, 2.5)], [(2, 3.0)])
    assert [row[2:4] for row in rows(page, "overview")[::2]] == [["3", "2.5"], ["2", "not finite"]]
    assert page.locator(".plot").count() == 1
    assert "Nothing has been logged yet" in report("begun").inner_text("body")


def test_a_long_run_is_thinned_but_keeps_its_ends_and_spikes(report):
    losses = [2 + step % 7 / 100 for step in range(50_000)]
    losses[12_344], losses[23_455], losses[34_566] = 9.0, 0.5, None
    line, means, crosses = curves(report(write_run("long", losses)), "loss")
    assert len(line) < 2_500 and all(losses[step - 1] == loss for step, loss in line)
    assert {1, 12_345, 23_456, 34_567, 50_000} <= dict(line).keys() and crosses == [(34_567, 9.0)]
    assert [mean for _, mean in means] == pytest.approx([2.03] * len(means), abs=0.03)


def test_users_text_stays_text(report):
    folder = write_run(MARKUP, status=SCRIPT, note=SCRIPT)
    write_jsonl(folder / "validation_<i>x.jsonl", [{"step": 0, "val_loss": 1.0, f"val_{SCRIPT}": 0.5}])
    write_jsonl(folder / "samples.jsonl", [{"step": 0, "prompt": MARKUP, "text": SCRIPT + "\ud83d"}])
    write_jsonl(write_run("plain") / "validation.jsonl", [{"step": 0, "val_loss": 2.0}])
    page = report(folder, "plain")
    assert page.locator('[data-name="loss"] .legendtext').all_text_contents() == [MARKUP, "plain"]
    assert page.locator("#charts h3").last.inner_text().strip() == f"Validation {SCRIPT}"
    assert rows(page, "overview")[0][:2] == [MARKUP, f"{SCRIPT} {SCRIPT}"]
    assert rows(page, "differences") == [["note", SCRIPT, "not set"]]
    assert page.locator("#samples .text").all_inner_texts() == [MARKUP, SCRIPT + "?"]
    page.locator('[data-name="val_loss"] .nsewdrag').hover(force=True)
    assert f"{MARKUP} (<i>x)" in page.locator('[data-name="val_loss"] .hoverlayer').text_content()
    assert page.locator("b, img").count() == 0


def test_samples_are_embedded_only_from_inside_the_run(report):
    folder = write_run("run")
    Image.new("RGB", (8, 6)).save(folder / "own.png")
    Image.new("RGB", (3, 3)).save("private.png")
    write_media(torch.zeros(3, 3, 16, 16), folder / "film", 8)
    (folder / "link.png").symlink_to("../private.png")
    Path("private.txt").write_text("for my eyes only")
    (folder / "recipe.yaml").unlink()
    (folder / "recipe.yaml").symlink_to("../private.txt")
    refused = ["../private.png", str(Path("private.png").resolve()), "link.png", "summary.json", "gone.png", "a\0.png"]
    files = [{"step": 0, "prompt": "files", "path": path} for path in ("own.png", "film.mp4", *refused)]
    replies = [{"step": step, "prompt": "words", "text": f"reply {step}"} for step in range(11)]
    write_jsonl(folder / "samples.jsonl", files + replies)
    page = report(folder)
    assert page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)") == [8]
    page.wait_for_function("() => document.querySelector('video').videoWidth === 16")
    assert page.locator("figure div.quiet").count() == len(refused)
    assert page.locator("figure div:not(.quiet)").all_inner_texts() == [f"reply {step}" for step in range(0, 11, 2)]
    assert "for my eyes only" not in page.content()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent"], "absent is not a folder"),
        (["runs"], "For the runs in it, name runs/*."),
        (["runs/a", "--to", "runs/a/training.jsonl"], "exists and is not an HTML page"),
        (["runs/a", "--to", "runs/a/summary.json/page.html"], "cannot be written"),
    ],
)
def test_bad_input_is_refused(cli, words, cause):
    write_run("runs/a")
    result = cli("report", *words)
    assert result.status == 2 and cause in result.err and not Path("report.html").exists()


def test_a_missing_plotly_names_the_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    assert "'.[report]'" in cli("report", write_run("run")).err


def test_the_report_does_not_wait_for_torch():
    command = [sys.executable, "-X", "importtime", "-m", "recipe_engine", "report", write_run("run")]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "plotly" in imports and "torch" not in imports


def test_an_evaluators_first_and_last_replies_stand_side_by_side_as_text(report, train):
    path = write_jsonl(Path("asked.jsonl"), [{"question": MARKUP, "answer": SCRIPT}])
    run = train(evaluators={"task": {"path": path, "metrics": ["exact_match", "perplexity"], "max_new_tokens": 2}})
    for step, reply in ((0, SCRIPT), (3, MARKUP)):
        file = run.folder / f"evaluations/task/step_{step:06d}.jsonl"
        write_jsonl(file, [json.loads(file.read_text()) | {"completion": reply}])
    page = report(run.folder)
    assert page.locator(".replies .text").all_inner_texts() == [MARKUP, SCRIPT, SCRIPT, MARKUP]
    assert curves(page, "task/perplexity") == [[(line["step"], line["perplexity"]) for line in run.evaluation_task]]
    assert rows(page, "evaluations .scores")[0][:3] == ["exact_match", *["0.0% (0.0% to 79.3%)"] * 2]
