"""The objective, resuming and samples."""

import math
from statistics import NormalDist

import av
import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from recipe_components.diffusion import Denoising
from recipe_engine import RecipeError, load_recipe
from recipe_engine.protocols import Span
from recipe_engine.rng import derive_seed
from tests.components.diffusion import pipelines
from tests.helpers import assert_identical, assert_same_run, gradients_of, target

ONE_STEP = {"step_scheduler__max_steps": 1, "checkpoint": None}


def draws_of(run):
    """For each example of the first step: its batch of one, its noise and its quantile."""
    for batch in run.dataloader.read([Span(1, 0, 1), Span(1, 1, 2)]):
        for own in run.objective.split(batch):
            generator = torch.Generator().manual_seed(own["seeds"][0])
            yield (
                own,
                torch.randn(own["latents"].shape, generator=generator),
                float(torch.rand((), generator=generator)),
            )


def test_a_flows_gradient_is_that_of_a_plain_loop_over_examples(diffuse, saved_pipeline):
    ours = diffuse(
        pipelines.SD3, objective={"shift": 3, "logit_mean": 0.5, "logit_std": 2}, clip_grad_norm=None, **ONE_STEP
    )
    model, losses = pipelines.load_pipeline(saved_pipeline(pipelines.SD3)).transformer, []
    for batch, noise, quantile in draws_of(ours.run):
        level = 1 / (1 + math.exp(-NormalDist(0.5, 2).inv_cdf(quantile)) / 3)
        noisy = batch["latents"].lerp(noise, level)
        prediction = model(noisy, timestep=torch.tensor([1000 * level]), **batch["text"]).sample
        losses.append((prediction - (noise - batch["latents"])).square().mean())
    (sum(losses) / 3).backward()
    torch.testing.assert_close(ours.gradients[0], gradients_of(model), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("kind", ["epsilon", "v_prediction"])
def test_sdxls_input_and_target_are_those_of_the_stock_ddpm_scheduler(diffuse, saved_pipeline, kind):
    run = diffuse(
        pipelines.SDXL,
        model__prediction_type=kind,
        objective__shift=None,
        dataset__aspect_ratios=[1],
        dataloader__image_batch_size=2,
        **ONE_STEP,
    ).run
    scheduler, conditions = (
        diffusers.DDPMScheduler.from_pretrained(saved_pipeline(pipelines.SDXL), subfolder="scheduler"),
        [],
    )
    for batch, noise, quantile in draws_of(run):
        arguments, target = run.objective.prepare(batch)
        given = batch["latents"], noise, torch.tensor([int(1000 * quantile)])
        torch.testing.assert_close(arguments["sample"], scheduler.add_noise(*given))
        torch.testing.assert_close(target["values"], noise if kind == "epsilon" else scheduler.get_velocity(*given))
        conditions.append(arguments["added_cond_kwargs"]["time_ids"][0].tolist())
    assert sorted(conditions) == [[32, 64, 0, 22, 44, 44]] * 2 + [[48, 48, 0, 0, 44, 44]]


def test_the_shift_by_resolution_is_that_of_fluxs_scheduler(diffuse):
    from diffusers.pipelines.flux.pipeline_flux import calculate_shift

    objective = Denoising(diffuse(pipelines.Flux, **ONE_STEP).run.processor, "uniform", shift="resolution")
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    scheduler.set_timesteps(sigmas=[0.9, 0.5, 0.1], mu=calculate_shift(3000))
    torch.testing.assert_close(objective.levels(torch.tensor([0.9, 0.5, 0.1]), 3000), scheduler.sigmas[:3])


def test_validation_has_nine_quantiles_and_the_same_noise_for_any_seed_or_batch_size(diffuse, media):
    settings = {
        "validation_dataset": {
            "_target_": "recipe_components.diffusion.MediaDataset",
            "path": media / "images",
            "resolutions": 32,
        },
        "optimizer__lr": 0,
    }
    first, last = diffuse(pipelines.Flux, **settings, **ONE_STEP).validation
    other, _ = diffuse(pipelines.Flux, **settings, seed=1, dataloader__image_batch_size=1, **ONE_STEP).validation
    by_quantile = [first[f"quantile_0.{number}/loss"] for number in range(1, 10)]
    assert (
        first["val_loss"] == last["val_loss"] == pytest.approx(other["val_loss"]) == pytest.approx(np.mean(by_quantile))
    )
    assert first["num_label_tokens"] == 27 and len(set(by_quantile)) == 9


@pytest.mark.parametrize(
    ("make", "more"),
    [
        (
            pipelines.Wan,
            {"peft": {"rank": 2, "dropout": 0.1}, "swap": True, "optimizer": target("pytorch_optimizer.Prodigy")},
        ),
        (None, {"optimizer": target("Automagic")}),
    ],
    ids=["video_lora", "from_scratch"],
)
def test_a_run_resumes_bit_for_bit_and_sampling_leaves_it_as_it_is(diffuse, media, make, more):
    validation = {"_target_": "recipe_components.diffusion.MediaDataset", "path": media / "images", "resolutions": 16}
    settings = {
        "validation_dataset": validation,
        "dataset__caption_dropout": 0.5,
        "step_scheduler": {"global_batch_size": 1, "max_steps": 5},
        **more,
    }
    samples = {
        "prompts": ["x"],
        "every": 2,
        "width": 16,
        "height": 16,
        "frames": 5 if make else 1,
        "num_inference_steps": 1,
    }
    diffuse(make, output_dir="run", **settings, step_scheduler__max_steps_this_run=3, callbacks__sample_images=samples)
    resumed = diffuse(make, output_dir="run", **settings, callbacks__sample_images=samples | {"prompts": ["y"]})
    assert_same_run(resumed, diffuse(make, **settings))
    written = sorted((resumed.folder / "samples").iterdir())
    assert [path.stem for path in written] == [f"step_00000{step}_1" for step in (0, 2, 4, 5)]
    if make:
        with av.open(written[0]) as container:
            assert len(list(container.decode())) == 5


def test_a_sample_is_the_picture_that_the_stock_pipeline_draws(diffuse, saved_pipeline):
    samples = {
        "prompts": ["a cat"],
        "width": 32,
        "height": 16,
        "num_inference_steps": 3,
        "guidance_scale": 2,
        "shift": None,
    }
    ours = diffuse(pipelines.Chroma, callbacks__sample_images=samples, **ONE_STEP)
    pipeline = pipelines.load_pipeline(saved_pipeline(pipelines.Chroma))
    noise = torch.randn(1, 4, 8, 16, generator=torch.Generator().manual_seed(derive_seed("sample", 0)))
    options = {"width": 32, "height": 16, "num_inference_steps": 3, "guidance_scale": 2}
    (theirs,) = pipeline("a cat", latents=pipeline._pack_latents(noise, 1, 4, 8, 16), **options).images
    difference = np.asarray(Image.open(ours.folder / "samples/step_000000_1.png"), float) - np.asarray(theirs)
    assert np.abs(difference).max() <= 1 < np.asarray(theirs).std()


def test_a_family_of_ones_own_is_named_by_path(diffuse, tmp_path):
    (tmp_path / "negative.py").write_text(
        "from recipe_components.diffusion import Pixels\n"
        "class Negative(Pixels):\n"
        "    def encode(self, vae, pixels):\n"
        "        return -super().encode(vae, pixels)\n"
    )
    ours, usual = (
        diffuse(**more, **ONE_STEP).run.dataloader.dataset for more in ({"model__family": "negative.py:Negative"}, {})
    )
    assert_identical(ours[0], {"latents": -usual[0]["latents"]})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"objective": None}, "set objective._target_"),
        ({"dataloader": None}, "set dataloader._target_"),
        ({"validation_dataset.path": "."}, "cannot read validation_dataset"),
        ({"step_scheduler.local_batch_size": 2}, "set image_batch_size"),
        ({"peft.use_dora": True}, "peft.use_dora does not fit"),
        ({"distributed.tp_size": 2, "swap": None}, "is a denoiser"),
    ],
)
def test_check_refuses_what_cannot_work(overrides, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe("diffusion/flux_lora", overrides)
