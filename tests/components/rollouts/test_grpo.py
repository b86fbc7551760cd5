"""GRPO's mathematics, and that nothing but the recipe decides its result."""

import itertools

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from recipe_components.lm import GenerationSettings, LanguageModel
from recipe_components.models import ByteTokenizer
from recipe_components.objectives import GRPO
from recipe_components.rollouts import Group, GroupSampler, Reply, batch_of
from recipe_engine import BaseRecipe, Callback, RecipeError, TrainingError
from tests import groups
from tests.groups import CASES, GROUP_SIZE, ROWS, STOPS, assert_as_plain, plain_loop, talking_model
from tests.helpers import assert_identical, assert_same_gradients, chat, gradients_of, mixture

LORA = {"peft": {"rank": 2}}
SIZE = "step_scheduler__local_batch_size"


@pytest.mark.parametrize("name", CASES)
def test_gradients_and_metrics_are_those_of_a_plain_loop_at_any_micro_batch_size(learn, saved_model, name):
    first, *others = (learn(name, **{SIZE: size}) for size in (1, 3, "auto"))
    expected = plain_loop(name, saved_model(), first.drawn)
    for run in (first, *others):
        assert run.drawn == first.drawn
        for ours, theirs in zip(run.gradients, expected.gradients, strict=True):
            assert_same_gradients(ours, theirs)
        assert_as_plain(run.weights, run.training, expected)
    assert all(0 < first.training[0][f"rollouts/{key}"] < 1 for key in ("cut_off", "tied"))
    assert name == "usual" or max(step["policy/clipped"] for step in expected.steps) > 0


@pytest.mark.parametrize("name", CASES)
def test_the_loss_is_trls_on_the_same_rollouts(learn, saved_model, name):
    import trl
    from datasets import Dataset

    options = dict(CASES[name])
    run = learn(name, step_scheduler__max_steps=2, step_scheduler__updates_per_batch=2)
    after_one = learn(name, step_scheduler__max_steps=1).folder / "model"
    questions, replies = zip(*run.drawn[0], strict=True)
    options |= {"num_iterations": 2, "scale_rewards": "group" if options.get("scale_rewards", True) else "none"}
    options |= {
        "num_generations": GROUP_SIZE,
        "per_device_train_batch_size": len(replies),
        "temperature": groups.TEMPERATURE,
    }
    options.pop("updates", None)
    # Its KL term is by default weighted by u as well.
    config = trl.GRPOConfig("trl", use_cpu=True, bf16=False, report_to="none", use_bias_correction_kl=False, **options)
    config.reward_weights, tokenizer = [1, groups.WEIGHT], ByteTokenizer()
    # It knows one stop token, and so takes a reply that ends in another for cut off.
    is_cut = [reply[-1] not in STOPS for reply in replies]

    def rollout_func(prompts, trainer):
        return {"prompt_ids": list(map(groups.prompt_of, questions)), "completion_ids": list(replies), "logprobs": None}

    rows = [next(row for row in ROWS if row["question"] == own) | {"prompt": chat(own)} for own in questions]
    with pytest.warns(UserWarning, match="experimental"):
        trainer = trl.GRPOTrainer(
            str(talking_model(saved_model())),
            [
                lambda completion_ids, kind, **others: groups.evens(completion_ids, kind),
                lambda completion_ids, kind, **others: groups.brief(completion_ids, kind),
            ],
            config,
            Dataset.from_list(rows),
            processing_class=tokenizer,
            rollout_func=rollout_func,
        )
    trainer.mask_truncated_completions, trainer.current_gradient_accumulation_steps = False, 1
    trainer.model.train()
    inputs = trainer._generate_and_score_completions(rows)
    if options.get("mask_truncated_completions"):
        inputs["completion_mask"][torch.tensor(is_cut)] = 0
        inputs["num_items_in_batch"] = inputs["completion_mask"].sum()
    losses = [trainer._compute_loss(trainer.model, inputs).item()]
    trainer.model.load_state_dict(AutoModelForCausalLM.from_pretrained(after_one).state_dict())
    losses.append(trainer._compute_loss(trainer.model, inputs).item())
    assert [step["loss"] for step in run.training] == pytest.approx(losses, abs=1e-5)
    assert abs(losses[1] - losses[0]) > 1e-3


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"model__config__attention_dropout": 0.5}),
        ("llama", {"objective__chunked_logits": False}),
        ("llama", {"rollouts__use_generation_config": True}),
        ("gemma2", {}),
        ("gpt2", {}),
    ],
)
def test_the_log_probabilities_at_sampling_are_those_in_the_loss(learn, architecture, options):
    run = learn(architecture=architecture, objective__beta=0.1, step_scheduler__max_steps=2, **options)
    assert all(step["sampling/logprob_gap"] < 1e-5 for step in run.training)
    assert all(step["sampling/num_label_tokens"] == step["num_label_tokens"] for step in run.training)


def test_the_generation_config_is_applied_only_on_request(learn):
    def unlike(**options):
        first_group = learn(step_scheduler__max_steps=1, **options).drawn[0][:GROUP_SIZE]
        return len({tuple(reply) for _, reply in first_group})

    assert (unlike(), unlike(rollouts__use_generation_config=True)) == (GROUP_SIZE, 1)


def test_tokens_are_drawn_as_often_as_their_probabilities_say(learn):
    run, count = learn(step_scheduler__max_steps=1).run, 4000
    settings = GenerationSettings(1, 0.1, seed=0, logits_processors=False, logprobs=True, batch_size=1000)
    replies = LanguageModel.of(run.model, run.mesh).generate([[5, 6]] * count, settings)
    with torch.no_grad():
        chances = (run.model(torch.tensor([[5, 6]], device=run.mesh.device)).logits[0, -1].cpu() / 0.1).softmax(0)
    found = torch.bincount(torch.tensor([reply.tokens[0] for reply in replies]), minlength=len(chances))
    assert chances.max() > 0.05
    assert ((found - count * chances).abs() < 5 * (count * chances).sqrt() + 2).all()


def test_draws_depend_on_the_seed_the_step_and_the_row_alone(learn):
    def replies(rows=ROWS[:4], **options):
        drawn = learn(dataset__rows=rows, optimizer__lr=0, step_scheduler__max_steps=2, **options).drawn
        return [[reply for question, reply in own if question == ROWS[0]["question"]] for own in drawn]

    first, second = replies()
    assert first != second and replies(seed=1)[0] != first
    assert replies([ROWS[5], ROWS[0]], rollouts__batch_size=3) == [first, second]
    twice = replies([ROWS[0]] * 2)[0]
    assert twice[:GROUP_SIZE] == first != twice[GROUP_SIZE:]


def test_a_groups_prompt_is_computed_once_and_a_tied_group_not_at_all(learn):
    seen = {True: 0, False: 0}

    def count(module, args):
        if isinstance(module, torch.nn.Embedding) and len(Counts.steps) == 2:
            seen[torch.is_grad_enabled()] += args[0].numel()

    Counts.steps = []
    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        options = {"step_scheduler__max_steps": 2, "dataset__rows": ROWS[:2], "callbacks__counts": {"_target_": Counts}}
        run = learn(**options)
    prompts = [len(groups.prompt_of(row["question"])) for row in ROWS[:2]]
    replies = [len(reply) for _, reply in run.drawn[1]]
    assert prompts[0] < seen[True] <= prompts[0] + sum(replies[:GROUP_SIZE])
    assert sum(replies) < seen[False] <= sum(prompts) + sum(replies)


class Counts(Callback):
    def before_step(self, run):
        self.steps.append(run.step)


@pytest.mark.parametrize("options", [{}, LORA, LORA | {"quantization": {}}], ids=["full", "lora", "qlora"])
def test_swapping_leaves_every_weight_unchanged(learn, options):
    name = "sequence" if options else "clipped"
    plain, swapped = learn(name, **options), learn(name, swap={"prefetch": 1}, **options)
    assert_identical(swapped.weights, plain.weights)
    assert not torch.equal(*(next(reversed(own.values())) for own in (plain.weights, plain.initial)))


@pytest.mark.parametrize(("name", "options"), [("sequence", {}), ("clipped", LORA | {"swap": {}})])
def test_a_run_that_stops_after_every_step_ends_with_the_same_weights(learn, tmp_path, name, options):
    unbroken, drawn = learn(name, **options), []
    for _ in range(4):
        resumed = learn(name, output_dir=tmp_path / "broken", step_scheduler__max_steps_this_run=1, **options)
        drawn += resumed.drawn
    assert_identical(resumed.weights, unbroken.weights)
    assert drawn == unbroken.drawn
    keys = ("loss", "reward/mean", "reward/brief", "rollouts/entropy")
    assert [[step[key] for key in keys] for step in resumed.training] == [
        [step[key] for key in keys] for step in unbroken.training
    ]


def test_replies_that_were_drawn_under_other_settings_are_not_trained_on(learn, caplog):
    start = {
        "checkpoint__restore_from": learn("sequence", step_scheduler__max_steps=1).folder,
        "step_scheduler__max_steps": 2,
    }
    assert not learn("sequence", **start).drawn and "sampled" not in caplog.text
    assert learn("sequence", rollouts__temperature=0.3, **start).drawn and "new ones are sampled" in caplog.text


def test_noise_on_the_embeddings_is_refused(learn):
    with pytest.raises(RecipeError, match="Remove NEFTune"):
        learn(transforms__noise={"_target_": "recipe_components.adapters.NEFTune"})


def test_the_reference_of_an_earlier_adapter_is_the_base_with_that_adapter(learn, saved_model):
    adapter = learn(**LORA, optimizer={"lr": 0.05, "eps": 1e-8}).folder / "model"
    run = learn("sequence", peft={"adapter_path": adapter})
    base = AutoModelForCausalLM.from_pretrained(talking_model(saved_model()))
    expected = plain_loop(
        "sequence", saved_model(), run.drawn, PeftModel.from_pretrained(base, adapter, is_trainable=True)
    )
    assert_as_plain(run.weights, run.training, expected)
    assert run.training[0]["policy/kl"] < 1e-9 < run.training[-1]["policy/kl"]


def test_a_new_adapter_or_a_named_model_is_the_same_reference(learn, saved_model):
    named = {"reference": {"pretrained_model_name_or_path": saved_model(), "swap": {}}}
    ours, theirs = learn("masked", **LORA), learn("masked", **LORA, models=named)
    torch.testing.assert_close(ours.weights, theirs.weights, rtol=0, atol=1e-6)
    assert ours.training[-1]["policy/kl"] == pytest.approx(theirs.training[-1]["policy/kl"], rel=1e-2)
    assert ours.training[-1]["policy/kl"] > 0


def test_a_micro_batch_that_is_split_for_lack_of_memory_gives_the_same_weights(learn):
    expected, run = learn("masked"), learn("masked", objective___target_=Cramped)
    torch.testing.assert_close(run.weights, expected.weights, rtol=0, atol=1e-5)
    for key in ("loss", "policy/kl", "num_label_tokens"):
        assert [step[key] for step in run.training] == pytest.approx([own[key] for own in expected.training], abs=1e-5)


class Cramped(GRPO):
    def loss(self, output, target):
        if len(target.reading.counts) > 2:
            raise MemoryError
        return super().loss(output, target)


def test_a_step_with_nothing_to_learn_from_has_a_gradient_of_zero_and_warns(learn, caplog):
    tied = learn(dataset__rows=[ROWS[1]], objective__scale_rewards=True)
    assert "100% of the last 4 groups tie" in caplog.text and "The mean reward is 0.1" in caplog.text
    cut = learn("masked", rollouts___target_=Endless)
    assert "100% of the replies in the last 7 groups were cut off" in caplog.text
    for run in (tied, cut):
        assert_identical(run.weights, run.initial)
        assert [(step["loss"], step["grad_norm"]) for step in run.training] == [(0, 0)] * 4


class Endless(GroupSampler):
    """Gets its replies elsewhere."""

    def sample(self, run, prompts, seeds):
        return [[Reply([seed % 50 + 5, 8], [-5.0, -5.0], is_cut=True) for seed in own] for own in seeds]


def test_validation_gives_the_negated_reward_of_the_same_draws_and_leaves_training_alone(learn):
    run = learn("sequence", validation_dataset__rows=ROWS, step_scheduler__val_every_steps=1)
    assert_identical(run.weights, learn("sequence").weights)
    for line, drawn in ((run.validation[0], run.drawn[0]), (run.validation[-1], run.drawn[-1])):
        assert -line["val_loss"] == pytest.approx(line["reward/mean"]) == groups.rewards_of(drawn).nanmean().item()
    still = learn(validation_dataset__rows=ROWS, optimizer__lr=0, step_scheduler__max_steps=1)
    assert still.drawn[0] == still.drawn[-1]


def test_the_best_checkpoint_by_a_reward_is_that_with_the_highest(learn):
    best = {"keep_best": 1, "best_metric": "reward/evens"}
    run = learn(validation_dataset__rows=ROWS, step_scheduler__val_every_steps=1, checkpoint=best, optimizer__lr=0.2)
    rewards = [line["reward/evens"] for line in run.validation]
    assert rewards[int(run.summary["best_checkpoint"][-1])] == max(rewards[1:]) > min(rewards[1:])


def test_distillation_learns_from_the_teacher_on_the_students_own_samples(learn, saved_model, teacher):
    objective = {"_target_": "recipe_components.objectives.Distillation", "kd_ratio": 1, "divergence": "reverse_kl"}
    models = {"teacher": {"pretrained_model_name_or_path": teacher}}
    data = mixture({"a": {"_target_": groups.PROMPTS, "rows": ROWS}}) | {"path": None, "rows": None}
    run = learn(objective=objective, models=models, dataset=data, step_scheduler__max_steps=1)
    assert run.training[0]["data/a/epochs"] == 4 / 7
    student, wiser = (AutoModelForCausalLM.from_pretrained(own) for own in (saved_model(), teacher))
    losses = []
    for question, reply in run.drawn[0]:
        tokens = torch.tensor([groups.prompt_of(question) + reply])
        ours, theirs = (own(tokens).logits[0, -len(reply) - 1 : -1, :259].log_softmax(1) for own in (student, wiser))
        losses.append((ours.exp() * (ours - theirs.detach())).sum(1))
    torch.cat(losses).mean().backward()
    assert_same_gradients(run.gradients[0], gradients_of(student))


class OwnRollouts:
    """Needs no base class. It rewards one token over another, after any prompt."""

    def roll_out(self, run, batches, split):
        prompts = [batch["prompts"] for batch in batches]
        replies = [Reply([7], [0.0], reward=1.0), Reply([9], [0.0], reward=0.0)]
        numbers = itertools.count()
        return [batch_of([Group(next(numbers), prompt, replies) for prompt in own]) for own in prompts]


def test_a_users_own_class_can_fill_the_slot(train, saved_model):
    run = train(objective={"_target_": GRPO}, dataset__rows=ROWS, rollouts={"_target_": OwnRollouts})
    before, after = (AutoModelForCausalLM.from_pretrained(own) for own in (saved_model(), run.folder / "model"))
    gains = [groups.logprobs(after, "Hi", [own]) - groups.logprobs(before, "Hi", [own]) for own in (7, 9)]
    assert gains[0] > 0.1 and gains[1] < -0.1


class Forgetful(BaseRecipe):
    def train_step(self, batches):
        self.metrics.add(self.executor.forward_backward(batches))
        self.callbacks.after_backward()


def test_a_loop_that_skips_the_rollouts_is_stopped_before_it_learns_from_placeholders(learn):
    with pytest.raises(TrainingError, match="rollouts was not asked"):
        learn(recipe={"_target_": Forgetful})
