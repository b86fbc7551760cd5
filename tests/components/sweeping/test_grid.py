"""Choices, the names of folders, and the sharing out of devices."""

import re
from types import SimpleNamespace

import pytest
import torch

from recipe_components.sweeping.checking import recipe_hash
from recipe_components.sweeping.devices import workers_for
from recipe_components.sweeping.grid import grid_of, split_choices
from recipe_components.sweeping.naming import assign_folders, folder_name
from recipe_components.sweeping.ranking import ranked, table
from recipe_components.sweeping.record import Line
from recipe_engine import RecipeError, load_recipe


@pytest.mark.parametrize(
    "choices",
    [
        ["1e-4", "3e-4"],
        ["[0.9, 0.95]"],
        ["[q_proj,v_proj]", "[[a,b],c]", "null"],
        ["{rank: 8, alpha: 16}", "{}"],
        ["{text: 'a},b', other: \"],\"}", "c"],
        ["'a,b'", '"c,d"'],
        ["'it''s,one'", "two"],
        ['"say \\",no"', '"slash\\\\"', "x"],
        ["it's", "that's"],
        ["${oc.env:RATE,1e-4}", "1e-3"],
        ["(q|v){1,2}", "f(a,b)"],
        ["happy :)", "sad"],
        [" as it is "],
    ],
)
def test_only_commas_outside_brackets_and_quotes_make_a_choice(choices):
    assert split_choices(",".join(choices)) == choices


def test_the_grid_has_every_combination_in_the_order_typed():
    grid = grid_of([("--a", "1, 2"), ("b", "[x,y]"), ("--c", "p,q")])
    assert ["".join(own.text for own in point) for point in grid] == ["1[x,y]p", "1[x,y]q", "2[x,y]p", "2[x,y]q"]
    assert [own.is_choice for own in grid[0]] == [True, False, True]


def test_plain_choices_name_their_folder_in_whichever_order_they_come():
    assert folder_name({"peft.rank": 8, "optimizer.lr": 3e-5}) == "lr-3e-05_rank-8"
    assert folder_name({"optimizer.lr": 3e-5, "peft.rank": 8}) == "lr-3e-05_rank-8"
    assert folder_name({"optimizer._target_": "torch.optim.SGD", "swap": None}) == "optimizer-torch.optim.SGD_swap-null"
    assert re.fullmatch(r"model-Qwen3-4B_\w{6}", folder_name({"model.pretrained_model_name_or_path": "Qwen/Qwen3-4B"}))


def test_any_values_get_safe_folders_that_differ_even_on_a_mac():
    texts = [
        "../../up",
        "/etc/x",
        "a/x",
        "b/x",
        "x",
        "X",
        "x.log",
        "..",
        "",
        "中文",
        "日本",
        "a b",
        "a\nb",
        "$(id)",
        "\ud83d",
    ]
    values = [*texts, "y" * 999, "y" * 998, [1, 2], {"a": 1}, 1, "1", -1, None]
    lines = [Line({key: value}, "", recipe_hash=key + repr(value)) for value in values for key in ("k", "中")]
    assign_folders(lines, [])
    assert all(re.fullmatch(r"\w[\w.+-]{0,120}", line.folder, re.ASCII) for line in lines)
    assert len({line.folder.lower() + ending for line in lines for ending in ("", ".log")}) == 2 * len(lines)


def test_a_run_that_is_not_done_or_not_finite_has_no_place_and_values_stay_text():
    found = [("finished", 2.0), ("stopped", 0.1), ("finished", None), ("stopped_early", 0.0), ("failed", 0.2)]
    lines = [Line({"k": "\x1b[2J[b]"}, f"r{at}", own, "why", {"m": value}) for at, (own, value) in enumerate(found)]
    assert [line.folder for line in ranked(lines, "m", False)] == ["r0", "r3"]
    assert table(lines, ranked(lines, "m", True), "m", {}).replace('"\\u001b[2J[b]"', "<the value  >").splitlines() == [
        "   m           k               folder  status",
        "1  0           <the value  >  r3      stopped early: why",
        "2  2           <the value  >  r0      finished",
        "-  0.1         <the value  >  r1      stopped: why",
        "-  not finite  <the value  >  r2      finished",
        "-  0.2         <the value  >  r4      failed: why",
    ]


def test_each_run_sees_only_its_own_gpus_among_the_visible_ones(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,GPU-ab, 2,3,4")

    def seen(devices=None, device="auto", rank_count=1):
        workers = workers_for(devices, SimpleNamespace(device=device), rank_count)
        return [worker.environment.get("CUDA_VISIBLE_DEVICES") for worker in workers]

    assert seen() == ["7", "GPU-ab", "2", "3", "4"]
    assert seen(rank_count=2) == ["7,GPU-ab", "2,3"]
    assert seen(["cuda:2", "cuda:2", "cuda:0"]) == ["2", "2", "7"]
    assert seen(device="cpu") == seen(device="cuda:3") == [None]
    for devices in (["cuda:1"], ["cuda:1", "cuda:1"]):
        with pytest.raises(RecipeError, match="needs that many GPUs"):
            seen(devices, rank_count=2)


def test_runs_on_a_cpu_share_its_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    workers = workers_for(["cpu", "cpu"], SimpleNamespace(device="cpu"), 2)
    assert [worker.environment for worker in workers] == [{"OMP_NUM_THREADS": "2"}] * 2


def test_a_recipe_with_its_own_rows_is_known_again_by_those(recipe):
    def hashed(answer):
        return recipe_hash(load_recipe(recipe, {"dataset.rows": [{"question": "q", "answer": answer}]}))

    assert hashed("a") == hashed("a") != hashed("b")
