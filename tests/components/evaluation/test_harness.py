"""`eval --tasks`, against what lm-evaluation-harness makes of the merged folder with its own `hf` model."""

import json
import math
import sys
from pathlib import Path

import datasets
import lm_eval
import numpy as np
import pytest
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from scipy import stats
from transformers import AutoConfig, AutoModelForCausalLM

from recipe_components.evaluation import harness_likelihood, harness_tasks
from recipe_components.lm.head_tiles import Tiling
from recipe_components.report.scores import verdict
from tests.helpers import ARCHITECTURES, read_jsonl, write_jsonl
from tests.small_tokenizers import SIZE, small_tokenizer

DOCS = [("one", "1"), ("two", "22"), ("three?", "333"), ("number four", "4444"), ("five ", "55"), ("Grüße", "6")]
COMMON = "dataset_path: json\ndataset_kwargs: {data_files: {test: ROWS, train: ROWS}}\ntest_split: test\n"
ASKING = "include: common\nfewshot_split: train\ndoc_to_text: '{{q}}'\n"
TASKS = {
    "pick": f"{ASKING}output_type: multiple_choice\ndoc_to_choice: choices\ndoc_to_target: 0\ndescription: Pick.\n"
    "metric_list: [{metric: acc}, {metric: acc_norm}]",
    "letter": f"{ASKING}output_type: multiple_choice\ndoc_to_choice: ['1', '2', '3']\ndoc_to_target: 1\n"
    "gen_prefix: So\nmetric_list: [{metric: acc}]",
    "word": f"{ASKING}output_type: loglikelihood\ntarget_delimiter: ''\nnum_fewshot: 0\n"
    "gen_prefix: '{{a[0]}}'\ndoc_to_target: '{{a[1:]}}<|im_end|>'\n"
    "metric_list: [{metric: acc}, {metric: perplexity}]",
    "write": f"{ASKING}output_type: generate_until\ndoc_to_target: '{{{{a}}}}'\n"
    "generation_kwargs: {until: ['33', ' ', e], max_gen_toks: 5}\nmetric_list: [{metric: exact_match}]\n"
    "filter_list: [{name: whole, filter: [{function: take_first}]}]",
    "read": "include: common\noutput_type: loglikelihood_rolling\ndoc_to_text: ''\ndoc_to_target: '{{text}}'\n"
    "metric_list: [{metric: word_perplexity}, {metric: bits_per_byte}]",
}
GROUP = "group: both\ntask: [pick, letter]\naggregate_metric_list: [{metric: acc, weight_by_size: false}]"


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    docs = [{"q": q, "a": a, "choices": [a, "no", f"{a} or so"], "text": f"{q} is {a}. " * 9} for q, a in DOCS]
    (folder / "common").write_text(COMMON.replace("ROWS", str(write_jsonl(folder / "rows.jsonl", docs))))
    for name, text in TASKS.items():
        (folder / f"{name}.yaml").write_text(f"task: {name}\n{text}")
    (folder / "both.yaml").write_text(GROUP)
    return folder


@pytest.fixture(autouse=True)
def requests_out(monkeypatch):
    """What `datasets` would report to its makers. The harness's own tasks, which take long to index, are left out."""
    sent = []
    monkeypatch.setattr("datasets.load.get_session", lambda: sent.append("a download count"))
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr(harness_tasks, "TaskManager", lambda **own: TaskManager(**own | {"include_defaults": False}))
    return sent


@pytest.fixture
def ours(cli, requests_out):
    def evaluate(model, *words):
        requests_out.clear()
        result = cli("eval", model, "--json", "--to", "rows.jsonl", *words)
        assert (result.status, requests_out) == (0, []), result.err
        return json.loads(result.out) | {"rows": read_jsonl("rows.jsonl"), "err": result.err}

    return evaluate


@pytest.fixture
def stock(tasks, monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    monkeypatch.setattr(HFLM, "get_model_info", lambda self: {})  # It would ask the hub.

    def evaluate(folder, names=("both", "word", "write", "read"), max_length=None, tokenizer=None, **options):
        model = HFLM(str(folder), tokenizer=tokenizer, device="cpu", dtype="float32", max_length=max_length)
        manager = TaskManager(include_path=tasks, include_defaults=False)
        return lm_eval.simple_evaluate(model, tasks=list(names), task_manager=manager, bootstrap_iters=0, **options)

    return evaluate


def assert_same(scores, rows, expected):
    """The scores are the harness's, and so is every response, which a share of six could hide."""
    named = {
        f"{task}/{key.removesuffix(',none')}": value
        for task, own in expected["results"].items()
        for key, value in own.items()
        if "," in key and "_stderr" not in key
    }
    assert scores["metrics"] == pytest.approx(named, rel=2e-4)
    assert len(rows) == sum(map(len, expected["samples"].values()))
    for row in rows:
        sample = expected["samples"][row["task"]][row["doc_id"]]
        assert row["prompt"] == sample["arguments"][0][0]
        responses = np.array([own for (own,) in sample["resps"]]).ravel().tolist()
        is_text = isinstance(responses[0], str)
        assert np.ravel(row["responses"]).tolist() == (
            responses if is_text else pytest.approx(responses, rel=2e-5, abs=2e-5)
        )


def test_a_run_scores_as_its_folder_does_with_its_template_and_solved_examples(ours, stock, learned, tasks):
    found = ours(learned, "--tasks", tasks, "--num-fewshot", "2", "--system", "Be brief.", "--batch-size", "4")
    options = {"num_fewshot": 2, "system_instruction": "Be brief.", "apply_chat_template": True}
    assert_same(found, found["rows"], stock(learned / "model", **options))
    assert found["examples"] == 30 and found["tasks"]["word"] == {"examples": 6, "num_fewshot": 0}
    assert "--num_fewshot 2 --system_instruction 'Be brief.' --apply_chat_template\n" in found["err"]


def test_learned_answers_are_found_greedy_and_stop_where_the_task_says(ours, stock, learned, tasks):
    found = ours(learned, "--tasks", "word,write", "--include-path", tasks, "--max-rows", "4")
    assert_same(found, found["rows"], stock(learned / "model", ["word", "write"], apply_chat_template=True, limit=4))
    assert [row["responses"] for row in found["rows"][4:]] == [["1"], ["22"], [""], ["4444"]]
    assert found["metrics"]["word/acc"] == 1 and found["cut_off"] == 0
    wilson = stats.binomtest(3, 4).proportion_ci(method="wilson")
    assert found["intervals"]["write/exact_match,whole"] == pytest.approx(list(wilson))
    short = ours(learned, "--tasks", tasks / "write.yaml", "--max-rows", "2", "--max-new-tokens", "1")
    assert [row["responses"] for row in short["rows"]] == [["1"], ["2"]] and short["cut_off"] == 2


@pytest.mark.parametrize(
    "settings",
    [
        {"swap": {"prefetch": 1}, "peft": {"rank": 4}},
        {"quantization": {}, "peft": {"rank": 4}},
        {"architecture": "granite", "peft": {"target_modules": ["lm_head"]}},
    ],
    ids=["swapped", "quantized", "an adapter on a scaled head"],
)
def test_an_adapter_scores_as_its_merged_export_does(ours, stock, train, cli, tasks, settings, monkeypatch):
    run = train(**settings).folder
    assert cli("export", run, "--to", "merged", "--merge").status == 0
    monkeypatch.setattr(harness_likelihood, "tiling_on", lambda device: Tiling(rows=64, logits=7 * 259))
    widest, head = [], harness_likelihood.ContinuationScorer._head
    monkeypatch.setattr(
        harness_likelihood.ContinuationScorer, "_head", lambda own, rows: widest.append(len(rows)) or head(own, rows)
    )
    found = ours(run, "--tasks", "pick,write,read", "--include-path", tasks, "--max-rows", "3")
    assert_same(found, found["rows"], stock("merged", ["pick", "write", "read"], apply_chat_template=True, limit=3))
    assert max(widest) == 7


@pytest.mark.parametrize("peft", [{"rank": 4}, None])
def test_the_base_gets_the_same_prompts_and_the_difference_is_paired(ours, stock, train, saved_model, tasks, peft):
    run = train(peft=peft).folder
    words = ("--include-path", tasks, "--base", "--plain", "--num-fewshot", "1", "--seed", "5")
    found = ours(run, "--tasks", "letter,word,read", *words)
    seeds = dict.fromkeys(("random_seed", "numpy_random_seed", "fewshot_random_seed"), 5)
    before = stock(saved_model(), ["letter", "word", "read"], tokenizer=str(run / "model"), num_fewshot=1, **seeds)
    assert_same(found["base"], [row | row["base"] for row in found["rows"]], before)

    # The jackknife, worked out from each text's log-likelihood and its bytes.
    rows = [row for row in found["rows"] if row["task"] == "read"]
    gains = np.array([row["responses"][0] - row["base"]["responses"][0] for row in rows]) / -math.log(2)
    sizes = np.array([len(row["doc"]["text"].encode()) for row in rows])
    margin = stats.t.ppf(0.975, 5) * ((gains.sum() - gains) / (sizes.sum() - sizes)).std() * math.sqrt(5)
    change, value = found["difference"], gains.sum() / sizes.sum()
    assert change["metrics"]["read/bits_per_byte"] == pytest.approx(value)
    assert change["intervals"]["read/bits_per_byte"] == pytest.approx([value - margin, value + margin])
    change["intervals"] = dict.fromkeys(change["intervals"], (0.1, 0.2))
    assert [verdict(change, name) for name in ("read/bits_per_byte", "letter/acc")] == ["worse", "better"]


@pytest.mark.parametrize("is_transform_known", [True, False])
def test_sentencepiece_and_a_table_of_positions_that_texts_outgrow(ours, stock, tasks, is_transform_known, monkeypatch):
    torch.manual_seed(0)
    sizes = {"vocab_size": SIZE, "n_positions": 24, "num_hidden_layers": 1, "initializer_range": 1.0}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", **ARCHITECTURES["gpt2"] | sizes))
    model.lm_head.weight.data[7:263] *= 0.01  # So that it writes words, and no bytes that are half of a character.
    model.save_pretrained("m")
    small_tokenizer("llama").save_pretrained("m")
    if not is_transform_known:
        monkeypatch.setattr(harness_likelihood.ContinuationScorer, "_transform", None)
    found = ours("m", "--tasks", "pick,write,read", "--include-path", tasks, "--plain", "--num-fewshot", "3")
    assert_same(found, found["rows"], stock("m", ["pick", "write", "read"], num_fewshot=3))
    assert "prompts lost their start, to fit the model's 24 tokens" in found["err"]


def test_draws_depend_on_the_seed_and_not_on_the_batch(ours, learned, tasks):
    def replies(*words):
        found = ours(learned, "--tasks", tasks / "write.yaml", "--temperature", "3", *words)
        return [row["responses"] for row in found["rows"]]

    assert replies() == replies("--batch-size", "1") != replies("--seed", "1")


def test_unsafe_code_is_not_even_imported_unless_it_is_allowed(cli, learned, tasks):
    Path("own").mkdir()
    Path("own/code.py").write_text("open('ran', 'w').close()\ndef same(docs):\n    return docs")
    text = "task: risky\ntag: daring\nunsafe_code: true\nprocess_docs: !function code.same"
    Path("own/risky.yaml").write_text(f"include: {tasks / 'word.yaml'}\n{text}")
    Path("own/group.yaml").write_text("group: wide\ntask: [{task: risky, num_fewshot: 1}]")
    for name in ("own", "own/risky.yaml", "risky", "daring", "wide", "ris*"):
        result = cli("eval", learned, "--tasks", name, "--include-path", "own")
        assert result.status == 2 and "--confirm-run-unsafe-code" in result.err and not Path("ran").exists()
    allowed = cli("eval", learned, "--tasks", "own/risky.yaml", "--confirm-run-unsafe-code", "--max-rows", "4")
    assert allowed.status == 0 and "risky/acc" in allowed.out and Path("ran").exists()


@pytest.mark.parametrize(
    ("text", "words", "complaint"),
    [
        ("", ["--tasks", "pik"], "pik is not a task. Did you mean pick?"),
        ("", ["--tasks", "gone.yaml"], "gone.yaml cannot be read"),
        ("", ["--tasks", "both,pick"], "pick is in pick and in an earlier one"),
        ("", ["--tasks", "pick", "--metric", "chrf"], "--metric cannot be used with --tasks"),
        ("", ["--tasks", "pick", "--stop", "x"], "--stop cannot be used with --tasks"),
        ("", ["--tasks", "pick", "--num-fewshot", "-1"], "must be 0 or more"),
        ("", ["--tasks", "pick", "--include-path", "gone"], "gone is not a folder"),
        ("", ["--tasks", "write", "--max-length", "4"], "Lower --max-new-tokens"),
        ("", ["--tasks", ","], "names no task"),
        ("", [], "--include-path is for the benchmarks"),
        ("doc_to_text: [", [], "own.yaml is not a task's YAML file"),
        ("doc_to_text: '{{questoin}}'", [], "'questoin' is undefined"),
        ("dataset_kwargs: {data_files: {test: gone.jsonl}}", [], "start at the working directory"),
        ("dataset_path: some/set\ndataset_kwargs: {}", [], "Its data, some/set, comes from the Hugging Face hub"),
        ("generation_kwargs: {until: x, num_beams: 4}", [], "num_beams in generation_kwargs"),
        ("group: loop\ntask: [pick, gone]", [], "own.yaml: gone is not a task"),
    ],
)
def test_bad_tasks_and_flags_are_refused(cli, learned, tasks, text, words, complaint, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    Path("own.yaml").write_text(f"include: {tasks / 'write.yaml'}\n{text}")
    result = cli("eval", learned, "--include-path", tasks, *words, *(["--tasks", "own.yaml"] if text else []))
    assert (result.status, result.out) == (2, "") and complaint in result.err


def test_without_the_extra_its_name_is_given(cli, learned, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "'.[harness]'" in cli("eval", learned, "--tasks", "arc_easy").err
