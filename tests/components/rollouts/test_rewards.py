"""What a reward is given, what may be named as one, and what the user sees of them."""

import asyncio
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from recipe_components.diagnostics.batches import read_batches
from recipe_components.models import ByteTokenizer
from recipe_components.rollouts import GroupSampler, Reply
from recipe_components.sweeping.ranking import usual_metric
from recipe_engine import RecipeError
from tests import groups
from tests.groups import ROWS
from tests.helpers import ROOT, chat, mixture, write_jsonl
from tests.pairs import scoring_model
from tests.trackers import tensorboard_events, tensorboard_texts

SAID = ["12", "It is 12", '{"a": 1}', "no"]
ASKED = [{"question": "Six and six?", "answer": 12}, {"question": "One and one?", "answer": "2"}]


class Scripted(GroupSampler):
    def sample(self, run, prompts, seeds):
        tokens = [[*ByteTokenizer().encode(text, add_special_tokens=False), 2] for text in SAID]
        return [[Reply(own, [-5.0] * len(own), text) for own, text in zip(tokens, SAID, strict=True)] for _ in prompts]


@pytest.fixture
def score(train):
    """Takes a step in which the model replies `SAID` to each row."""

    def run(rewards, rows=ASKED, **overrides):
        settings = {"objective": {"_target_": groups.GRPO}, "dataset.rows": rows, "step_scheduler.max_steps": 1}
        return train(**settings | {"rollouts": {"_target_": Scripted, "rewards": rewards}} | overrides)

    return run


def test_a_function_in_trls_form_gets_what_trl_would_give_it(score):
    given = {}

    def spy(prompts, **others):
        given.update(others, prompts=prompts)
        others["log_metric"]("seen", len(prompts))
        others["log_extra"]("column", [0] * len(prompts))
        return torch.arange(len(prompts))

    rows = [
        {"prompt": chat("Hi"), "tests": [{"in": 1}], "label": False, "solution": {"x": [1]}},
        {"prompt": "Once upon", "Source ": "tales"},
    ]
    (step,) = score([spy], rows).training
    assert given["prompts"] == [chat("Hi")] * 4 + ["Once upon"] * 4
    assert given["completions"] == [[{"role": "assistant", "content": text}] for text in SAID] + SAID
    assert [ByteTokenizer().decode(own[:-1]) for own in given["completion_ids"]] == SAID * 2
    for name in ("tests", "label", "solution", "Source "):
        assert given[name] == [row.get(name) for row in rows for _ in SAID]
    assert given["source"] == given["Source "]
    assert (given["trainer_state"].global_step, given["trainer_state"].max_steps) == (0, 1)
    assert (step["reward/spy"], step["reward_log/seen"]) == (3.5, 8)


def test_trls_own_rewards_work_unchanged(score):
    from trl.rewards import get_soft_overlong_punishment

    rewards = {"format": "trl.rewards.think_format_reward", "length": get_soft_overlong_punishment(9, 6)}
    (step,) = score(rewards).training
    assert (step["reward/format"], step["reward/length"]) == (0, -0.5)


async def slowly(completions):
    await asyncio.sleep(0)
    return [None if own[0]["content"] == "no" else 1 for own in completions]


def is_short(reply, reference):
    return len(reply) <= len(reference)


def test_metrics_and_functions_of_every_form_are_weighted_and_each_logged(score):
    rewards = {"last": "final_number", "json": "json_valid", "slowly": slowly, "short": is_short}
    rewards["file"] = f"{ROOT}/examples/largest/rewards.py:correct"
    run = score(rewards, rollouts__reward_weights={"last": 2, "short": -1})
    means = {"last": 2 / 8, "json": 4 / 8, "slowly": 1, "short": 2 / 8, "file": 2 / 8}
    assert {name: run.training[0][f"reward/{name}"] for name in rewards} == means
    assert [line["reward"] for line in run.samples] == [2 + 1 + 1 - 1 + 1, 2 + 1 + 1, 1 + 1, -1]
    assert [(line["prompt"], line["text"]) for line in run.samples] == [("Six and six?", text) for text in SAID]
    assert run.training[0]["reward/mean"] == (9 + 5) / 8


def test_wrapped_functions_tensors_and_a_shared_semaphore_work_at_every_step(score):
    limit = asyncio.Semaphore(1)

    async def judged(completions):
        async def one():
            async with limit:
                return await asyncio.sleep(0, 1.0)

        return await asyncio.gather(*(one() for _ in completions))

    def wrapper(*arguments, **others):
        return list(torch.ones(len(others["completions"])))

    def by_field(answer, **others):
        return [1] * len(others["completions"])

    run = score([judged, wrapper, by_field], step_scheduler__max_steps=2)
    assert [step["reward/mean"] for step in run.training] == [3, 3]


@pytest.mark.parametrize(
    ("row", "reference"),
    [
        ({"problem": "P", "solution": "2, since 5", "answer": 2, "messages": chat("P", "So.")}, "2"),
        ({"prompt": chat("P"), "question": "Q", "solution": "2", "text": "A page.", "input": [1]}, "2"),
        ({"messages": chat("P", "So.")}, "So."),
        ({"prompt": "1+1=", "response": "2"}, "2"),
        ({"question": "P", "answer": {"a": 1}}, '{"a": 1}'),
        ({"question": "P", "label": 0}, "0"),
    ],
)
def test_a_reward_and_an_evaluator_get_the_same_prompt_and_reference(score, row, reference):
    seen = []

    def spy(reply, reference, prompt):
        seen.append((prompt, reference))
        return 0

    score([spy], [row], evaluators__task={"rows": [row], "metrics": [spy], "max_new_tokens": 1})
    assert seen == [("1+1=" if "response" in row else "P", reference)] * 6


def test_a_function_of_the_tokens_serves_as_a_metric_too(score):
    def length(completion_ids):
        return list(map(len, completion_ids))

    run = score([length], evaluators__task={"rows": ASKED, "metrics": [length], "max_new_tokens": 3})
    assert run.evaluation_task[0]["length"] == 3


def test_a_sweep_with_no_validation_goes_by_the_reward(score):
    metrics = score(["final_number"]).summary["metrics"]
    assert metrics["reward/mean"] == 0.25
    assert usual_metric([SimpleNamespace(is_done=True, metrics=metrics)], []) == "reward/mean"


def test_a_reward_model_reads_each_conversation_in_its_own_template(score, saved_model, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(scoring_model(saved_model()))
    tokenizer = ByteTokenizer()
    tokenizer.chat_template = "{% for own in messages %}[{{ own.role }}] {{ own.content }}<|im_end|>{% endfor %}"
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "judge")
    judge = {"_target_": "recipe_components.classification.SequenceScorer", "pretrained_model_name_or_path": "judge"}
    run = score(
        [{"model": "judge"}, slowly], models={"judge": judge | {"swap": {}}}, rollouts__reward_weights={"slowly": 0}
    )
    stock = AutoTokenizer.from_pretrained(tmp_path / "judge")
    expected = [
        model(**stock.apply_chat_template(chat("Six and six?", own), return_tensors="pt")).logits.item() for own in SAID
    ]
    assert [line["reward"] for line in run.samples] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(RecipeError, match=r"models\.judge has no trained head"):
        score([{"model": "judge"}], models={"judge": judge | {"pretrained_model_name_or_path": saved_model()}})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions, answer: [own + 1 for own in answer], r"mine failed on .*rows.jsonl:2 with TypeError"),
        (
            lambda completions, answer: [math.nan if own == "2" else 0 for own in answer],
            r"mine has returned nan for .*rows.jsonl:2",
        ),
        (lambda completions: [1], r"mine has returned 1 scores for the 8 rows that begin with .*rows.jsonl:1"),
        (lambda completions: ["good"] * 8, r"mine has returned 'good' for .*rows.jsonl:1"),
        (lambda completions: 1.0, r"mine has returned 1.0, and not a list"),
        (lambda completions, answers: [], r"mine takes `answers`, which no row has. Did you mean answer\?"),
    ],
)
def test_a_reward_that_goes_wrong_is_named_with_its_row(score, function, message):
    write_jsonl(Path("rows.jsonl"), ASKED)
    with pytest.raises(RecipeError, match=rf"rollouts\.rewards\.{message}"):
        score({"mine": function}, dataset={"path": Path("rows.jsonl").absolute(), "rows": None})


def test_a_row_that_a_metric_cannot_score_is_refused_before_the_model_is_loaded(score):
    with pytest.raises(RecipeError, match=r"rows:3: the row has no reference to compare"):
        score(["exact_match"], [*ASKED, {"question": "Why?"}], model__pretrained_model_name_or_path=".")


def test_a_mixtures_rows_all_have_each_others_fields(score):
    sets = {"a": {"_target_": groups.PROMPTS, "rows": ASKED}, "b": {"_target_": groups.PROMPTS, "rows": ROWS[:2]}}

    def known(completions, answer, kind):
        return [(one is None) != (other is None) for one, other in zip(answer, kind, strict=True)]

    sizes = {"global_batch_size": 1, "max_steps": 4}
    run = score([known], None, dataset=mixture(sets) | {"path": None}, step_scheduler=sizes)
    assert [step["reward/known"] for step in run.training] == [1] * 4


def test_the_report_and_the_saved_batches_have_the_samples(score, cli):
    run = score(["final_number"], callbacks__save_batches={"steps": [1]})
    assert cli("report", run.folder, "--to", "page.html").status == 0
    assert all(f"step 1, reward {own}" in Path("page.html").read_text() for own in (0, 1))
    (batch,) = read_batches(run.folder / "diagnostics/batches_step_000001.json")
    assert [own["reward"] for own in batch["example_outcomes"]] == [1, 1, 0, 0, 0, 0, 0, 0]


def test_a_tracker_gets_the_reward_and_each_sample_with_its_own(score):
    events = tensorboard_events(score(["final_number"], loggers__tensorboard=True).folder / "tensorboard")
    assert [event.value for event in events.Scalars("reward/mean")] == [0.25]
    for number, (text, reward) in enumerate(zip(SAID, (1, 1, 0, 0), strict=True), 1):
        (shown,) = tensorboard_texts(events, f"samples/{number}/text")
        assert shown.endswith(f"    {text}\n    \n    reward: {reward}")


def test_a_changed_reward_is_told_on_resume_and_the_result_opens_without_it(cli, recipe):
    code = "SIGN = -1\n\ndef short(completion_ids):\n    return [SIGN * len(own) for own in completion_ids]\n"
    Path("mine.py").write_text(code)
    words = [
        recipe,
        f"objective._target_={groups.GRPO}",
        "rollouts={rewards: [mine.py:short], max_new_tokens: 2}",
        "output_dir=run",
    ]
    assert cli(*words, "step_scheduler.max_steps=1").status == 0
    assert "has changed" not in cli(*words, "step_scheduler.max_steps=2").err
    Path("mine.py").write_text(code.replace("-1", "1"))
    assert "the file of short has changed" in cli(*words, "step_scheduler.max_steps=3").err
    Path("mine.py").unlink()
    assert cli("generate", "run", "--prompt", "Hi", "--max-new-tokens", "2").status == 0
    assert cli("export", "run", "--to", "out").status == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rollouts=null", "Add `rollouts`"),
        ("rollouts.rewards=null", "rollouts.rewards is missing"),
        ("rollouts.rewards.a=exact_mach", "Did you mean exact_match?"),
        ("rollouts.rewards.a=perplexity", "rollouts.rewards.a"),
        ("rollouts.rewards.mean=contains", "needs another name"),
        ("rollouts.rewards.a=collections.Counter", "write {_target_: collections.Counter}"),
        ("rollouts.rewards.a.modl=judge", "Write {model: NAME}"),
        ("rollouts.rewards.a.model=judge", "needs models.judge"),
        ("rollouts.reward_weights.digit=2", "Did you mean digits?"),
        ("rollouts.group_size=1", "compared with the others"),
        ("rollouts.temperature=0", "greater than 0"),
        ("peft=null", "Name it again as models.reference"),
        ("objective=null", "taught its own samples"),
        ("dataset._target_=recipe_components.data.ChatDataset", "needs prompts to reply to in dataset"),
        ("dataset.on_long_row=truncate", "cut off a prompt's end"),
        ("dataloader.pack_length=99", "Remove dataloader.pack_length"),
        ("step_scheduler.skip_steps=2-3", "cannot be used with updates_per_batch"),
        ("distributed.pp_size=2 swap=null --nproc-per-node 2", "samples one token at a time"),
    ],
)
def test_check_refuses_what_cannot_work(cli, words, message):
    result = cli("check", "smoke/grpo", *words.split())
    assert result.status == 2 and message in result.err


@pytest.mark.parametrize(("option", "message"), [("kd_ratio=0.5", "Set it to 1"), ("top_k=4", "sampled nothing yet")])
def test_distillation_on_samples_refuses_labels_and_a_cache(cli, option, message):
    data = [f"{slot}._target_={groups.PROMPTS}" for slot in ("dataset", "validation_dataset")]
    words = ["check", "smoke/distillation", "rollouts=true", "objective.kd_ratio=1", *data]
    assert cli(*words).status == 0
    assert message in cli(*words, f"objective.{option}").err
