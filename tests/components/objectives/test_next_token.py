"""The objective's shortcuts, against the stock model on one example at a time."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from transformers import AutoModelForCausalLM

from recipe_components.lm import blockwise_attention, chunked_loss, fused_attention, layout
from recipe_components.lm.blockwise_attention import Rule
from recipe_components.lm.chunked_loss import LogitTransform, Targets, Tiling, losses_from_states
from recipe_engine import Callback, RecipeError, Stage, Transform
from tests.helpers import ARCHITECTURES, ODD_ARCHITECTURES, assert_identical, gradients_of, stock_loss

ONE_STEP = {"step_scheduler": {"max_steps": 1, "global_batch_size": 7, "local_batch_size": 7}}
KEEP_THEIR_ATTENTION = ("bloom", "gpt_oss", "llama4_text")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that tiny models are cut into several blocks, tiles and chunks, as real ones are."""
    monkeypatch.setattr(blockwise_attention, "_ROWS_PER_BLOCK", {"cpu": 1})
    monkeypatch.setattr(blockwise_attention, "_MOST_KEYS_KEPT", 40)
    monkeypatch.setattr(chunked_loss, "tiling_on", lambda device: Tiling(rows=100, logits=259 * 30))


def stock_gradients(folder, examples):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    stock_loss(model, examples).backward()
    return gradients_of(model)


def assert_same_gradients(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("architecture", ARCHITECTURES | ODD_ARCHITECTURES)
def test_the_shortcuts_give_the_stock_models_gradients_or_give_way(train, saved_model, examples, architecture):
    ours = train(architecture, **ONE_STEP)
    assert_same_gradients(ours.gradients[0], stock_gradients(saved_model(architecture), examples))
    objective = ours.run.objective
    assert objective.chunked_logits
    has_ours = architecture not in KEEP_THEIR_ATTENTION
    assert objective.lm.arranger.attention_per_example == objective.share_prefixes == has_ours
    assert objective.attention_per_example == (has_ours and architecture != "lfm2")


@pytest.mark.parametrize("shortcut", ["attention_per_example", "share_prefixes", "chunked_logits"])
def test_each_shortcut_can_be_turned_off(train, saved_model, examples, shortcut):
    ours = train("gemma2", objective={shortcut: False}, **ONE_STEP)
    assert not getattr(ours.run.objective, shortcut)
    assert_same_gradients(ours.gradients[0], stock_gradients(saved_model("gemma2"), examples))


def test_an_attention_that_the_recipe_names_is_used(train):
    assert not train(model__attn_implementation="eager", **ONE_STEP).run.objective.attention_per_example


class CountTokens(Callback):
    def on_start(self, run):
        seen = run.tokens_seen = []
        run.model.model.norm.register_forward_hook(lambda module, args, output: seen.append(output.shape[1]))


@pytest.mark.parametrize(
    ("change", "is_shared"),
    [({}, True), ({"peft__dropout": 0.1}, False), ({"model__config__attention_dropout": 0.1}, False)],
)
def test_a_shared_beginning_is_computed_once_unless_there_is_dropout(train, change, is_shared):
    rows = [[*range(10, 60), 100 + index, 7, 8] for index in range(7)]
    dataset = {"_target_": "tests.parts.Rows", "rows": rows}
    ours = train(dataset=dataset, callbacks__count={"_target_": CountTokens}, **ONE_STEP, **change)
    assert ours.run.tokens_seen == [50 + 7 * 2 if is_shared else 7 * 52]
    assert ours.training[0]["num_tokens_per_step"] == 7 * 53


def test_equal_nested_and_branching_examples_keep_their_own_gradients(train, saved_model):
    trunk = list(range(10, 40))
    rows = [trunk, [*trunk[:20], 5, 6], trunk, [9], trunk[:12], [*trunk[:20], 5, 7, 8], [4, *trunk]]
    ours = train("mistral", dataset={"_target_": "tests.parts.Rows", "rows": rows}, **ONE_STEP)
    examples = [(torch.tensor([row]),) * 2 for row in rows if len(row) > 1]
    assert_same_gradients(ours.gradients[0], stock_gradients(saved_model("mistral"), examples))


@pytest.mark.parametrize("seed", range(20))
def test_every_taught_token_is_predicted_once_from_exactly_its_own_past(seed):
    chance = random.Random(seed)
    rows = [chance.choices([3, 4], k=chance.randint(1, 9)) for _ in range(chance.randint(1, 8))]
    labels = [[chance.choice([token, -100]) for token in row] for row in rows]
    examples = [(torch.tensor(row), torch.tensor(own)) for row, own in zip(rows, labels, strict=True)]
    inputs, sources, targets, _ = layout.segmented(examples, torch.device("cpu"), share=True, trim=True)
    row, found, pasts = inputs["input_ids"][0], inputs["example_layout"], {}
    paths = found.paths.split([segment.example_length for segment in found.segments])
    for segment, path in zip(found.segments, paths, strict=True):
        assert inputs["position_ids"][0, path].tolist() == list(range(len(path)))
        pasts |= {int(path[end]): row[path[: end + 1]].tolist() for end in range(segment.shared, len(path))}
    expected = [
        (row[:at], own[at]) for row, own in zip(rows, labels, strict=True) for at in range(1, len(row)) if own[at] > 0
    ]
    assert sorted(zip(map(pasts.get, sources.tolist()), targets.tolist(), strict=True)) == sorted(expected)


def attention_inputs(device="cpu", dtype=torch.float32):
    """A row of two examples, of which the second shares 9 tokens with the first."""
    segments = [layout.Segment(0, 70, 0), layout.Segment(70, 105, 9)]
    found = layout.Layout(segments, torch.tensor([*range(70), *range(9), *range(70, 105)], device=device))
    torch.manual_seed(0)
    shapes = (6, 105, 16), (2, 114, 16), (2, 114, 16)
    return found, [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def textbook_attention(query, key, value, rule):
    outputs = []
    for queries, keys, values in zip(query.split(70, 1), key.split(70, 1), value.split(70, 1), strict=True):
        scores = queries.float() @ keys.float().repeat_interleave(3, 0).mT * rule.scale
        scores = rule.softcap * torch.tanh(scores / rule.softcap) if rule.softcap else scores
        positions = torch.arange(keys.shape[1], device=query.device)
        age = positions[-queries.shape[1] :, None] - positions
        weights = scores.masked_fill((age < 0) | (age >= (rule.window or math.inf)), -math.inf).softmax(2)
        outputs.append(weights @ values.float().repeat_interleave(3, 0))
    return torch.cat(outputs, 1).transpose(0, 1)


def with_gradients(output, inputs):
    return [output.float(), *(part.float() for part in torch.autograd.grad(output.float().sin().sum(), inputs))]


@pytest.mark.parametrize("window", [None, 1, 5, 14, 15, 30, 69, 70])
@pytest.mark.parametrize("softcap", [None, 1.5])
def test_blockwise_attention_is_the_textbook_one(window, softcap):
    (found, inputs), rule = attention_inputs(), Rule(0.4, window, softcap)
    ours = blockwise_attention.blockwise_attention(*inputs, found, rule)
    expected = with_gradients(textbook_attention(*inputs, rule), inputs)
    torch.testing.assert_close(with_gradients(ours, inputs), expected, rtol=1e-4, atol=1e-5)


def test_attention_dropout_keeps_the_mean_and_has_the_right_gradient():
    found, inputs = attention_inputs()

    def dropped(*parts, seed=0):
        torch.manual_seed(seed)
        return blockwise_attention.blockwise_attention(*parts, found, Rule(0.1, dropout=0.3))

    plain = textbook_attention(*inputs, Rule(0.1))
    mean = torch.stack([dropped(*inputs, seed=seed) for seed in range(100)]).mean(0)
    assert (mean - plain).norm() < 0.1 * plain.norm() < (dropped(*inputs) - plain).norm()
    for index, gradient in enumerate(with_gradients(dropped(*inputs), inputs)[1:]):
        step = 0.03 * gradient / gradient.norm()
        ends = [dropped(*inputs[:index], inputs[index] + way * step, *inputs[index + 1 :]) for way in (1, -1)]
        assert (ends[0].sin() - ends[1].sin()).sum().item() == pytest.approx(0.06 * gradient.norm().item(), rel=1e-2)


@pytest.mark.parametrize("window", [None, 14])
@pytest.mark.parametrize(
    ("kernel", "device", "softcap"),
    [
        ("attention_by_example", "cpu", None),
        *(
            pytest.param(f"{name}_attention", "cuda", softcap, marks=pytest.mark.gpu)
            for name, softcap in (("flash", None), ("efficient", None), ("flex", 1.5))
        ),
    ],
)
def test_fused_attention_is_the_textbook_one(kernel, device, softcap, window):
    (found, inputs), rule = attention_inputs(device, torch.float16), Rule(0.2, window, softcap)
    ours = with_gradients(getattr(fused_attention, kernel)(*inputs, found, rule), inputs)
    torch.testing.assert_close(ours, with_gradients(textbook_attention(*inputs, rule), inputs), rtol=0.01, atol=0.02)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "mistral"])
def test_the_shortcuts_hold_in_bf16(train, saved_model, examples, architecture, device):
    ours = train(architecture, precision="bf16", device=device, **ONE_STEP)
    assert ours.run.objective.share_prefixes and ours.run.objective.chunked_logits
    for name, expected in stock_gradients(saved_model(architecture), examples).items():
        assert (ours.gradients[0][name].cpu() - expected).norm() < 0.05 * expected.norm(), name


@pytest.mark.parametrize("count", [0, 1, 95])
def test_the_chunked_loss_is_torchs_with_a_bias_a_scale_and_a_cap(count):
    head, hidden = torch.nn.Linear(8, 259), (5 * torch.randn(count, 8)).requires_grad_()
    targets, inputs = torch.randint(259, (count,)), [hidden, head.weight, head.bias]
    ours = losses_from_states(hidden, head, Targets(targets), LogitTransform(0.5, 3.0)).total / 7
    expected = F.cross_entropy(3 * torch.tanh(head(hidden) * 0.5 / 3), targets, reduction="sum") / 7
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, inputs)] for loss in (ours, expected)))


class ClampsLogits(Transform):
    """Only far above the logits of the tiny model."""

    stage = Stage.ADAPT

    def apply(self, model):
        model.register_forward_hook(lambda module, args, output: setattr(output, "logits", output.logits.clamp(max=30)))
        return model


def test_a_model_that_does_something_unknown_to_its_logits_keeps_its_head(train):
    assert not train(transforms__clamp={"_target_": ClampsLogits}, **ONE_STEP).run.objective.chunked_logits


@pytest.mark.parametrize(
    ("peft", "is_chunked"), [({"target_modules": ["lm_head"]}, False), ({"modules_to_save": ["lm_head"]}, True)]
)
def test_an_adapted_or_trained_head_gets_stock_pefts_gradients(train, saved_model, examples, peft, is_chunked):
    first = train("qwen3", peft=peft, **ONE_STEP)
    ours = train("qwen3", peft={"adapter_path": first.folder / "model"}, **ONE_STEP)
    base = AutoModelForCausalLM.from_pretrained(saved_model("qwen3"))
    model = PeftModel.from_pretrained(base, first.folder / "model", is_trainable=True)
    stock_loss(model, examples).backward()
    assert_same_gradients(ours.gradients[0], gradients_of(model))
    assert ours.run.objective.chunked_logits == is_chunked


class Generate(Callback):
    def after_step(self, run):
        run.generated = generate(run.model)


def generate(model):
    prompts = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
    return model.generate(prompts, attention_mask=prompts > 0, max_new_tokens=5, do_sample=False, pad_token_id=0)


def test_a_callback_can_generate_between_steps(train):
    ours = train("gemma2", callbacks__generate={"_target_": Generate}, activation_checkpointing=True)
    assert torch.equal(ours.run.generated, generate(AutoModelForCausalLM.from_pretrained(ours.folder / "model")))
    assert_identical(ours.weights, train("gemma2").weights)


def collate_with(label):
    return lambda examples: {"input_ids": torch.tensor([[4, 5, 6]]), "labels": torch.tensor([[4, label, 6]])}


@pytest.mark.parametrize(("label", "message"), [(259, "has token 259"), (-1, "has the label -1")])
def test_a_label_that_is_no_token_is_refused(train, label, message):
    with pytest.raises(RecipeError, match=message):
        train(dataloader__collate_fn={"_target_": collate_with, "label": label})
