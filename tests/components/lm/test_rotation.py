"""RoPE that follows the length, against a fresh stock model for each example."""

import pytest
import torch
import torch.nn.functional as F

from recipe_components.lm import GenerationSettings, LanguageModel, packed
from tests.helpers import gradients_of
from tests.parts import pad_batch
from tests.scaled_rope import LIMIT, MODELS, scaled_rope_model

_chance = torch.Generator().manual_seed(0)
ROWS = [torch.randint(3, 259, (length,), generator=_chance) for length in (60, 9, LIMIT + 1, LIMIT, 30)]
for _row in ROWS:
    _row[:5] = ROWS[0][:5]


def alone(model_type, rows):
    """The summed loss, and its gradients."""
    total, gradients = 0.0, {}
    for row in rows:
        stock = scaled_rope_model(model_type)
        loss = F.cross_entropy(stock(row[None], use_cache=False).logits[0, :-1], row[1:], reduction="sum")
        loss.backward()
        total += loss.item()
        gradients = {name: own + gradients.get(name, 0) for name, own in gradients_of(stock).items()}
    return total, gradients


def assert_same_gradients(actual, expected, scale=1):
    for name, own in expected.items():
        assert (actual[name] * scale - own).norm() <= 1e-4 * own.norm() + 1e-6, name


def padded_on_the_left(examples):
    flipped = pad_batch([{key: row.flip(0) for key, row in example.items()} for example in examples])
    batch = {key: rows.flip(1) for key, rows in flipped.items()}
    batch["labels"][batch["attention_mask"].cumsum(1) == 1] = -100
    return batch


@pytest.mark.parametrize("model_type", MODELS)
def test_each_example_gets_its_own_scaling_however_it_is_arranged_and_whatever_came_before(model_type):
    model = scaled_rope_model(model_type)
    ours, own_attention = LanguageModel(model), LanguageModel(model, attention_per_example=False)
    for rows in (ROWS, ROWS[1:4:2], ROWS[4:]):
        _, expected = alone(model_type, rows)
        for lm, collate in ((ours, packed), (own_attention, packed), (ours, pad_batch), (ours, padded_on_the_left)):
            model.zero_grad()
            model(ROWS[0][None])
            (
                -torch.cat(lm.token_logprobs(collate([{"input_ids": row, "labels": row} for row in rows]))).sum()
            ).backward()
            assert_same_gradients(gradients_of(model), expected)


def test_examples_that_are_too_short_to_be_scaled_still_share_their_prefix():
    batch = packed([{"input_ids": row, "labels": row} for row in ROWS[1:4:2]])
    assert LanguageModel(scaled_rope_model("phi3")).arrange(batch).inputs["input_ids"].shape == (1, 8 + 15 - 5)


@pytest.mark.parametrize("model_type", ["llama", "phi3"])
def test_a_run_with_swap_and_recomputation_trains_and_validates_each_example_as_alone(train, model_type):
    scaled_rope_model(model_type).save_pretrained("base")
    rows = {"_target_": "tests.parts.Rows", "rows": [row.tolist() for row in ROWS]}
    ours = train(
        model__pretrained_model_name_or_path="./base",
        dataset=rows,
        validation_dataset=rows,
        optimizer__lr=0.0,
        step_scheduler={"max_steps": 1, "global_batch_size": 5, "local_batch_size": 3},
        activation_checkpointing=True,
        swap=True,
    )
    (loss, expected), count = alone(model_type, ROWS), sum(map(len, ROWS)) - len(ROWS)
    assert_same_gradients(ours.gradients[0], expected, count)
    assert ours.validation[-1]["val_loss"] == pytest.approx(loss / count, rel=1e-6)


@pytest.mark.parametrize("model_type", ["llama", "phi3"])
def test_each_prompt_gets_its_own_scaling_and_short_ones_go_together(model_type):
    model, seen = scaled_rope_model(model_type), []
    model.generation_config.eos_token_id = None
    lm, prompts = LanguageModel(model), [ROWS[0][5 : 5 + length] for length in (4, 9, 14, 20, 40)]
    lm.token_logprobs(packed([{"input_ids": ROWS[0], "labels": ROWS[0]}]))
    model.register_forward_hook(lambda module, args, output: seen.append(output.logits[:, -1]))
    lm.generate([prompt.tolist() for prompt in prompts], GenerationSettings(5))
    options = {"max_new_tokens": 5, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    expected = [torch.cat(scaled_rope_model(model_type).generate(prompt[None], **options).logits) for prompt in prompts]
    # The first calls are the trial and the short prompts' prefill.
    together = torch.stack(expected[:2], 1).flatten(0, 1)
    torch.testing.assert_close(torch.cat(seen[-20:]), torch.cat([together, *expected[2:]]))
