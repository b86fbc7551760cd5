"""A user's mistake ends in a message, and Ctrl-C in one line."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from recipe_engine import load_recipe, run
from tests.helpers import ROOT, read_jsonl, write_jsonl

FAILING = "from recipe_engine import Callback\nclass Fails(Callback):\n    def {}(self, *run):\n        {{}}['key']\n"


@pytest.mark.parametrize(
    ("words", "place", "cause"),
    [
        ("model.attn_implementation=flash_attention_2", "model", "flash"),
        ("model.config.num_attention_heads=7", "model", "heads"),
        ("model.config.num_key_value_heads=3", "model", "heads"),
        ("optimizer._target_=torch.optim.LBFGS", "optimizer._target_", "computes the loss again"),
        ("optimizer._target_=torch.optim.SparseAdam", "optimizer._target_", "sparse gradients"),
    ],
)
def test_what_a_library_refuses_names_the_slot_and_the_cause(cli, words, place, cause):
    result = cli("smoke/full", words)
    assert result.status == 2 and f": {place}" in result.err and cause in result.err.lower()
    assert "Traceback" not in result.err and not any(Path().glob("outputs/*/*"))


@pytest.mark.parametrize(
    ("words", "slot"),
    [
        ("optimizer.capturable=true", "optimizer"),
        ("lr_scheduler._target_=torch.optim.lr_scheduler.StepLR lr_scheduler.step_size=0", "lr_scheduler"),
    ],
)
def test_a_setting_that_torch_finds_fault_with_only_in_a_step_names_its_slot(cli, recipe, words, slot):
    result = cli(recipe, *words.split(), "device=cpu")
    assert result.status == 1 and f": {slot} failed in a step" in result.err


@pytest.mark.parametrize("method", ["__init__", "on_start"])
def test_any_error_of_a_component_that_is_being_set_up_has_its_line_and_a_traceback_on_request(cli, recipe, method):
    Path(f"fails{method}.py").write_text(FAILING.format(method))
    Path("my.yaml").write_text(f"_base_: {recipe}\ncallbacks:\n  x: {{_target_: 'fails{method}.py:Fails'}}\n")
    plain, detailed = cli("my.yaml"), cli("my.yaml", "--traceback")
    assert plain.status == detailed.status == 2 and "Traceback" not in plain.err
    assert "my.yaml:3: callbacks.x failed with KeyError: 'key'" in plain.err and "--traceback" in plain.err
    assert f'fails{method}.py", line 4, in {method}' in detailed.err
    with pytest.raises(KeyError):  # As a program that was written against release 0.1.0 expects.
        run("my.yaml")


def test_an_empty_recipe_of_a_run_is_refused(cli, train):
    train(output_dir="run")
    Path("run/recipe.yaml").write_text("")
    for words in (["run/recipe.yaml"], ["generate", "run", "--prompt", "a"], ["export", "run", "--to", "out"]):
        result = cli(*words)
        assert result.status == 2 and "recipe.yaml:1: a recipe is a mapping" in result.err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no device that is always full")
def test_a_full_disk_at_the_start_is_refused_and_the_run_starts_once_there_is_room(cli, recipe):
    Path("run").mkdir()
    Path("run/.summary.json.partial").symlink_to("/dev/full")
    result = cli(recipe, "output_dir=run")
    assert result.status == 2 and "summary.json cannot be used: No space left on device. Make room" in result.err
    Path("run/.summary.json.partial").unlink(missing_ok=True)
    assert cli(recipe, "output_dir=run").status == 0


def test_a_disk_that_takes_no_byte_at_all_is_refused(cli, recipe):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, usual[1]))
    try:
        result = cli(recipe, "dataset.cache_dir=cache")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert result.status == 2 and "File too large" in result.err


INTERRUPT = "os.kill(os.getpid(), signal.SIGINT); time.sleep(5)"


@pytest.mark.parametrize(
    "code",
    [
        f"try:\n    {INTERRUPT}\nexcept BaseException:\n    pass",
        f"def Part():\n    try:\n        {INTERRUPT}\n    except BaseException:\n        raise RuntimeError",
        f"class Part:\n    def __del__(self):\n        {INTERRUPT}",
        f"import atexit\n@atexit.register\ndef Part():\n    {INTERRUPT}\nPart = dict",
    ],
    ids=["in an import that hides it", "where it becomes another error", "in a finalizer", "as Python exits"],
)
def test_ctrl_c_ends_in_one_line_wherever_it_falls(code):
    """The command is a real process. Its work is a stand-in, so that it need not import torch."""
    Path("part.py").write_text(f"import os, signal, time\n{code}\n")
    program = "from recipe_engine.cli import check, main\ndef work(_): __import__('part').Part()\n"
    program += "check.execute = work\nraise SystemExit(main())"
    result = subprocess.run(
        [sys.executable, "-c", program, "check", "smoke/full"],
        env=os.environ | {"PYTHONPATH": f".:{ROOT}:{ROOT / 'components'}"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (130, "Interrupted.\n")


@pytest.mark.parametrize("name", ["llama_sft", "llama_full", "llama_8b_small_gpu", "tool_calls", "vlm_sft", "classify"])
def test_a_new_recipe_differs_from_the_bundled_one_only_in_holding_examples_out(cli, name):
    assert cli("new", name).status == 0
    bundled, copy = (
        {path: spec.written for path, spec in load_recipe(own).specs.items()} for own in (name, f"{name}.yaml")
    )
    del bundled["validation_dataset"]
    assert copy == bundled | {"dataset": bundled["dataset"] | {"validation_fraction": 0.05}}


def test_a_new_recipe_with_only_its_data_changed_validates_on_the_users_own_rows(cli, saved_model):
    cli("new", "llama_sft")
    write_jsonl(Path("mine.jsonl"), [{"question": f"Say {number}", "answer": "abc"} for number in range(10, 50)])
    document = yaml.safe_load(Path("llama_sft.yaml").read_text())
    document["dataset"]["path"] = "mine.jsonl"
    Path("llama_sft.yaml").write_text(yaml.safe_dump(document))
    tiny = [
        f"model.pretrained_model_name_or_path={saved_model()}",
        "tokenizer._target_=recipe_components.models.ByteTokenizer",
    ]
    assert cli("llama_sft.yaml", *tiny, "step_scheduler.max_steps=4", "output_dir=run").status == 0
    assert read_jsonl("run/validation.jsonl")[0]["num_label_tokens"] == 2 * len("abc|")
    assert "say nothing of your data" in cli("check", "llama_sft", "dataset.path=mine.jsonl").err


@pytest.mark.parametrize(
    "words",
    ["check ~nobodys.yaml", "smoke/full dataset.path=~nobodys/rows.jsonl", "export ~nobodys/run --to out"],
)
def test_a_tilde_before_no_users_name_is_a_missing_file(cli, words):
    result = cli(*words.split())
    assert result.status == 2 and "~nobodys" in result.err and "Traceback" not in result.err


def test_a_file_whose_name_begins_with_a_tilde_is_found(recipe):
    rows = write_jsonl(Path("~nobodys.jsonl"), [{"question": "Why?", "answer": "So."}])
    assert str(rows.resolve()) in str(load_recipe(recipe, {"dataset.path": rows.name}).specs["dataset"].options["path"])


@pytest.mark.parametrize(
    "key", ["output_dir: {}", "import_paths: [{}]", "dataset: {{path: {}}}", "swap: {{working_dir: {}}}"]
)
@pytest.mark.parametrize("path", [r'"~a\0"', r'"\ud800"'])
def test_a_path_that_no_file_can_have_is_refused_at_its_line(cli, key, path):
    Path("my.yaml").write_text(f"_base_: smoke/full\n{key.format(path)}\n")
    result = cli("check", "my.yaml")
    assert result.status == 2 and "my.yaml:2" in result.err and "no file's name can have" in result.err
