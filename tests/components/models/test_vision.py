"""Training on images, against stock transformers and peft."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

from recipe_components.checkpoint import export_checkpoint
from recipe_components.diagnostics import read_batches
from recipe_components.lm.batches import halves
from recipe_components.models.blocks import find_blocks
from recipe_components.swap.footprint import measure
from recipe_engine import RecipeError, load_recipe
from tests.helpers import assert_identical, gradients_of, swap_of
from tests.vision import stock_inputs

NAME = "model.pretrained_model_name_or_path"
OWN_NAMES = {"vision_tower": "vision_model", "connector": "connector", "language_model": "text_model"}


def stock_loss(model, processor, numbers):
    rows = [stock_inputs(processor, number) for number in numbers]
    counts = [int((row["labels"] != -100).sum()) for row in rows]
    return sum(model(**row).loss * count for row, count in zip(rows, counts, strict=True)) / sum(counts)


@pytest.mark.parametrize("architecture", ["idefics3", "llava", "gemma3", "llava_next"])
def test_gradients_are_those_of_a_plain_loop_over_examples_with_any_number_of_images(train, seeing, architecture):
    overrides = seeing(architecture)
    ours = train(**overrides, step_scheduler={"global_batch_size": 7, "max_steps": 1})
    model = AutoModelForImageTextToText.from_pretrained(overrides[NAME]).train()
    loss = stock_loss(model, AutoProcessor.from_pretrained(overrides[NAME]), range(7))
    loss.backward()
    torch.testing.assert_close(ours.gradients[0], gradients_of(model), rtol=1e-4, atol=1e-5)
    assert ours.training[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert ours.training[0]["data/num_images"] == 7 and ours.run.objective.chunked_logits


def test_a_micro_batch_is_padded_only_to_its_own_longest_text_and_largest_image(train, seeing):
    overrides = seeing("llava_next")
    ours = train(**overrides, step_scheduler__max_steps=1, callbacks__save_batches={"every": 1})
    processor = AutoProcessor.from_pretrained(overrides[NAME])
    stock = [stock_inputs(processor, number) for number in range(4)]
    lengths = [row["input_ids"].shape[1] for row in stock]
    batches = read_batches(ours.folder / "diagnostics/batches_step_000001.json")
    first, second = (ours.run.objective.prepare(batch)[0] for batch in batches)
    assert (first["input_ids"].shape, second["input_ids"].shape) == ((2, max(lengths[:2])), (2, max(lengths[2:])))
    assert (first["pixel_values"].shape, second["pixel_values"].shape) == ((1, 3, 3, 16, 16), (4, 5, 3, 16, 16))
    assert ours.training[0]["data/num_padding_tokens"] == abs(lengths[0] - lengths[1]) + abs(lengths[2] - lengths[3])
    alone = ours.run.objective.prepare(halves(batches[1])[1])[0]
    assert torch.equal(alone["pixel_values"], stock[3]["pixel_values"])


@pytest.mark.parametrize(
    "ways", [("frozen", "trained", "lora"), ("lora", "frozen", "trained"), ("trained", "lora", "frozen")], ids="_".join
)
def test_each_part_is_frozen_trained_or_adapted_at_its_own_rate_and_stock_peft_loads_it(train, seeing, capsys, ways):
    part = dict(zip(ways, OWN_NAMES, strict=True))
    ours = train(
        **seeing(),
        peft={"target_modules": [part["lora"]], "modules_to_save": [part["trained"]]},
        param_groups={"own": {"patterns": [part["trained"]], "lr": 1e-3}},
        validation_dataset=seeing()["dataset"],
        optimizer={"weight_decay": 0, "eps": 1e-12},
        step_scheduler__max_steps=1,
    )
    moved = {name: float((weight - ours.initial[name]).abs().max()) for name, weight in ours.weights.items()}
    largest = {
        way: max((size for name, size in moved.items() if OWN_NAMES[part[way]] in name), default=0) for way in ways
    }
    assert largest == pytest.approx({"frozen": 0, "trained": 1e-3, "lora": 1e-2}, rel=1e-3)
    base = AutoModelForImageTextToText.from_pretrained(seeing()[NAME])
    frozen = base.model.get_submodule(OWN_NAMES[part["frozen"]]).parameters()
    size = sum(item.numel() for item in frozen) + base.lm_head.weight.numel() * (part["frozen"] == "language_model")
    assert f"{size:,}: frozen" in capsys.readouterr().err
    export_checkpoint(ours.folder, "merged", merge=True)
    for model, folder in (
        (PeftModel.from_pretrained(base, ours.folder / "model"), ours.folder / "model"),
        (AutoModelForImageTextToText.from_pretrained("merged"), "merged"),
    ):
        loss = stock_loss(model.eval(), AutoProcessor.from_pretrained(folder), range(7)).item()
        assert ours.validation[0]["val_loss"] != pytest.approx(loss, rel=1e-4)
        assert ours.validation[1]["val_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("idefics3", {"peft": True}), ("llava", {"transforms__freeze__patterns": ["connector"]})],
    ids=["lora", "full"],
)
def test_both_towers_swap_and_resume_bit_for_bit(train, seeing, architecture, options):
    settings = seeing(architecture) | options | {"dataloader": {"shuffle": True}}
    swapping = {"swap": {"prefetch": 1, "memory": "1TiB"}, "activation_checkpointing": True, "output_dir": "run"}
    train(**settings, **swapping, step_scheduler__max_steps_this_run=1)
    swapped = train(**settings, **swapping | {"swap": {"prefetch": 1}}, dataloader__num_workers=1)
    assert_identical(swapped.weights, train(**settings).weights)
    assert len(swap_of(swapped).blocks) == 6 and not any("projector" in name for name in swapped.weights)
    stock = AutoModelForImageTextToText.from_pretrained(swapped.folder / "model").state_dict()
    assert_identical({name: stock[name] for name in swapped.weights}, swapped.weights)


def test_the_connector_trains_alone_though_a_micro_batch_has_no_image(train, seeing):
    frozen = seeing() | {"transforms__freeze__patterns": ["vision_tower", "language_model"]}
    apart, together = (train(**frozen, step_scheduler__local_batch_size=size) for size in (1, 4))
    torch.testing.assert_close(apart.gradients[0], together.gradients[0])
    assert list(apart.weights) == ["model.connector.modality_projection.proj.weight"]


def test_swaps_plan_counts_the_vision_tower_though_the_longest_example_has_no_image(train, seeing):
    run = train(**seeing("llava"), step_scheduler__max_steps_this_run=1).run
    saved = measure(run, list(find_blocks(run.model).values()), []).saved
    assert [size > 0 for size in saved] == [True, True, False, True, True, True]  # Llava skips its tower's last block.


def test_the_processors_settings_are_used_and_saved_and_a_wrong_one_is_refused(train, seeing):
    whole, tiled = (
        train(**seeing(), processor=own, step_scheduler__max_steps=1) for own in ({"do_image_splitting": False}, {})
    )
    assert whole.training[0]["num_tokens_per_step"] < tiled.training[0]["num_tokens_per_step"]
    assert not AutoProcessor.from_pretrained(whole.folder / "model").image_processor.do_image_splitting
    with pytest.raises(RecipeError, match="Did you mean do_image_splitting"):
        train(**seeing(), processor__do_image_spliting=False)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("vlm_sft", {"distributed.pp_size": 2}, "sees images"),
        ("vlm_sft", {"dataloader.pack_length": 100}, "saves nothing with images"),
        ("llama_sft", {"processor.do_image_splitting": False}, "is for images"),
    ],
)
def test_check_refuses_what_cannot_work(name, overrides, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(name, overrides)
