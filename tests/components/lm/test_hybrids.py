"""Models with state-space, linear attention or convolution layers, against the stock model on each example alone."""

import pytest
import torch

from recipe_components.lm import GenerationSettings, LanguageModel, mixers, packed
from tests.helpers import gradients_of, stock_loss
from tests.hybrids import HYBRIDS, tiny_model
from tests.parts import pad_batch

_chance = torch.Generator().manual_seed(0)
ROWS = [torch.randint(3, 259, (length,), generator=_chance) for length in (41, 9, 19, 2, 18)]
ROWS[2][:6] = ROWS[0][:6]
EXAMPLES = [{"input_ids": row, "labels": row} for row in ROWS]
ONE_STEP = {"step_scheduler": {"max_steps": 1, "global_batch_size": 7, "local_batch_size": 7}}


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    for name, own in expected.items():
        assert (actual[name].cpu() - own).norm() <= 2e-4 * own.norm() + 1e-7, name


def stock_gradients(model_type, examples):
    stock = tiny_model(model_type, HYBRIDS[model_type], attn_implementation="eager")
    stock.config.use_cache = False
    stock_loss(stock, examples).backward()
    return gradients_of(stock)


@pytest.mark.parametrize("model_type", HYBRIDS)
def test_a_hybrid_goes_unpadded_with_the_stock_models_gradients_and_is_right_when_padded(model_type):
    expected = stock_gradients(model_type, [(row[None], row[None]) for row in ROWS])
    model, shapes = tiny_model(model_type, HYBRIDS[model_type]), []
    lm = LanguageModel(model)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    for collate in (packed, pad_batch):
        model.zero_grad()
        (-torch.cat(lm.token_logprobs(collate(EXAMPLES))).mean()).backward()
        assert_same_gradients(gradients_of(model), expected)
    # No last token predicts anything, and six are shared.
    assert shapes == [(1, sum(map(len, ROWS)) - 5 - 6), (5, 41)]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("jamba", {"swap": True, "activation_checkpointing": True}),
        ("jamba", {"activation_checkpointing": {"modules": ["mamba"]}}),
        ("zamba2", {"activation_checkpointing": {"modules": ["mamba_decoder"]}}),
        ("mamba2", {"swap": {"offload_activations": True}}),
        ("lfm2", {"compile": {"backend": "eager"}, "activation_checkpointing": True}),
    ],
)
def test_swap_recomputation_and_compilation_keep_the_examples_apart(train, examples, caplog, model_type, settings):
    tiny_model(model_type, HYBRIDS[model_type]).save_pretrained("base")
    ours = train(model__pretrained_model_name_or_path="./base", **ONE_STEP, **settings)
    assert "padded instead" not in caplog.text
    assert_same_gradients(ours.gradients[0], stock_gradients(model_type, examples))


def test_a_recomputed_block_gets_the_boundaries_of_its_own_call_and_not_of_the_latest(train):
    tiny_model("jamba", HYBRIDS["jamba"]).save_pretrained("base")
    still = {"optimizer__lr": 0.0, "activation_checkpointing": True}
    run = train(model__pretrained_model_name_or_path="./base", **ONE_STEP, **still).run
    both = [own for part in (EXAMPLES[:2], EXAMPLES[2:]) for own in run.objective.lm.token_logprobs(packed(part))]
    (-torch.cat(both).mean()).backward()
    assert_same_gradients(gradients_of(run.model), stock_gradients("jamba", [(row[None], row[None]) for row in ROWS]))


def test_a_mixer_that_is_not_recognised_is_found_out_and_padded(monkeypatch, caplog):
    model = tiny_model("falcon_h1", HYBRIDS["falcon_h1"])
    monkeypatch.setattr(mixers, "_is_mixer", lambda module: module is model.model.layers[0].mamba)
    (-torch.cat(LanguageModel(model).token_logprobs(packed(EXAMPLES))).mean()).backward()
    assert "padded instead" in caplog.text
    assert_same_gradients(gradients_of(model), stock_gradients("falcon_h1", [(row[None], row[None]) for row in ROWS]))


@pytest.mark.parametrize(("model_type", "is_changed"), [("bamba", False), ("recurrent_gemma", True)])
def test_padding_on_the_left_is_warned_of_where_it_changes_the_result(caplog, model_type, is_changed):
    lm, row = LanguageModel(tiny_model(model_type, HYBRIDS[model_type])), ROWS[0][None]
    labels, mask = row.masked_fill(torch.arange(41) <= 10, -100), torch.arange(41)[None] >= 10
    (ours,) = lm.token_logprobs({"input_ids": row, "labels": labels, "attention_mask": mask})
    (alone,) = lm.token_logprobs({"input_ids": row[:, 10:], "labels": row[:, 10:]})
    assert ("pads on the left" in caplog.text) == is_changed == (not torch.allclose(ours, alone, atol=1e-4))


def test_examples_share_a_call_of_a_mixer_only_where_that_costs_little_padding():
    assert mixers.grouped([10, 500, 498, 12, 200], call_cost=32) == [[1, 2], [4], [3, 0]]
    assert mixers.grouped([10, 500, 498, 12, 200], call_cost=2048) == [[1, 2, 4, 3, 0]]


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "bamba", "lfm2", "minimax", "recurrent_gemma", "rwkv"])
def test_each_prompt_of_a_batch_gets_the_logits_that_it_would_get_alone(model_type):
    model = tiny_model(model_type, HYBRIDS.get(model_type, {"vocab_size": 259, "hidden_size": 32})).eval()
    prompts, seen = [ROWS[0].tolist(), ROWS[1].tolist(), ROWS[2][:9].tolist(), ROWS[3].tolist()], []
    model.generation_config.eos_token_id = None
    model.register_forward_hook(lambda module, args, output: seen.extend(output.logits[:, -1]))
    LanguageModel(model).generate(prompts, GenerationSettings(3))
    ours = torch.stack(seen[-12:])
    for prompt in prompts:
        model.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)
        assert all((ours - logits).abs().amax(1).min() < 1e-5 for logits in seen[-3:])
