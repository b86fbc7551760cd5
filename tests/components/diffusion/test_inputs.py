"""Pipelines, settings and files that are unusual, and are either read rightly or refused."""

import json
import shutil
import threading
from contextlib import nullcontext

import diffusers
import pytest
import torch
from PIL import Image

from recipe_components.diffusion.encoders import Encoders
from recipe_components.diffusion.pipeline_files import PipelineFiles
from recipe_engine import RecipeError
from tests.components.diffusion import pipelines

ONE_STEP = {"step_scheduler__max_steps": 1, "checkpoint": None}


@pytest.fixture
def no_encoding(monkeypatch):
    monkeypatch.setattr(Encoders, "_briefly", lambda self: pytest.fail("An encoder was loaded."))


def test_a_shift_by_resolution_needs_a_scheduler_that_has_one(diffuse):
    with pytest.raises(RecipeError, match=r"objective\.shift is resolution.*Give a number"):
        diffuse(pipelines.Wan, objective__shift="resolution")


def test_sdxl_with_edms_scheduler_is_refused(diffuse, saved_pipeline, tmp_path, no_encoding):
    folder = shutil.copytree(saved_pipeline(pipelines.SDXL), tmp_path / "edm")
    diffusers.EDMEulerScheduler().save_pretrained(folder / "scheduler")
    index = json.loads((folder / "model_index.json").read_text()) | {"scheduler": ["diffusers", "EDMEulerScheduler"]}
    (folder / "model_index.json").write_text(json.dumps(index))
    with pytest.raises(RecipeError, match=r"model\.pretrained_model_name_or_path has a scheduler with no beta_"):
        diffuse(pipelines.SDXL, model__pretrained_model_name_or_path=folder)


@pytest.mark.parametrize(("variant", "shard_size"), [("fp16", None), ("bf16", "10KB")])
def test_a_pipeline_with_only_a_variant_trains_as_with_plain_names(
    diffuse, saved_pipeline, tmp_path, variant, shard_size
):
    pipeline, folder = pipelines.load_pipeline(saved_pipeline(pipelines.Chroma)), tmp_path / "variant"
    pipeline.save_pretrained(folder, variant=variant, max_shard_size=shard_size)
    assert bool(list(folder.glob("*/*.index.*"))) == bool(shard_size)
    ours = diffuse(
        pipelines.Chroma, model__pretrained_model_name_or_path=folder, dataset__cache_dir=tmp_path / "new", **ONE_STEP
    )
    torch.testing.assert_close(ours.gradients, diffuse(pipelines.Chroma, **ONE_STEP).gradients)


def test_the_shards_of_a_variant_arrive_at_the_same_time(hub):
    shards = {f"{number}.safetensors": bytes([number]) for number in range(3)}
    index = json.dumps({"weight_map": {shard: shard for shard in shards}}).encode()
    files = shards | {"diffusion_pytorch_model.safetensors.index.fp16.json": index}
    hub.commit("team/tiny", {"model_index.json": b"{}"} | {f"unet/{name}": own for name, own in files.items()})
    everyone = threading.Barrier(len(shards), timeout=10)

    def meet(method, filename):
        if method == "GET" and filename.removeprefix("unet/") in shards:
            everyone.wait()

    hub.intercept = meet
    pipeline = PipelineFiles("team/tiny", None, None, {}, nullcontext)
    assert {path.name: path.read_bytes() for path in pipeline.weights("unet")} == shards


def test_an_encoder_without_weights_is_laid_to_the_model(diffuse, saved_pipeline, tmp_path):
    folder = shutil.copytree(saved_pipeline(pipelines.Flux), tmp_path / "partial")
    (folder / "text_encoder/model.safetensors").unlink()
    with pytest.raises(RecipeError, match=r" model\.pretrained_model_name_or_path names .*text_encoder"):
        diffuse(pipelines.Flux, model__pretrained_model_name_or_path=folder)


@pytest.mark.parametrize(("make", "resolution"), [(pipelines.HiDream, 80), (pipelines.SD3, 400)])
def test_too_large_a_resolution_is_refused_before_encoding(diffuse, no_encoding, make, resolution):
    with pytest.raises(RecipeError, match=r"dataset\.resolutions makes .* takes at most"):
        diffuse(make, dataset__resolutions=resolution)


def test_hidream_takes_a_square_of_any_size_and_no_other_sample_over_its_limit(diffuse):
    square = diffuse(pipelines.HiDream, dataset__resolutions=80, dataset__aspect_ratios=[1], **ONE_STEP)
    assert square.training[0]["loss"] > 0
    with pytest.raises(RecipeError, match=r"sample_images\.width and height are 80 x 64"):
        diffuse(pipelines.HiDream, callbacks__sample_images={"prompts": ["x"], "width": 80, "height": 64})


def test_two_families_of_one_name_do_not_share_latents(diffuse, tmp_path):
    latents = []
    for factor in (1, 2):
        (path := tmp_path / f"times_{factor}.py").write_text(
            "from recipe_components.diffusion import Pixels\n"
            "class Scaled(Pixels):\n"
            "    def encode(self, vae, pixels):\n"
            f"        return {factor} * super().encode(vae, pixels)\n"
        )
        latents.append(diffuse(model__family=f"{path}:Scaled", **ONE_STEP).run.dataloader.dataset[0]["latents"])
    assert latents[0].any() and torch.equal(latents[1], 2 * latents[0])


def test_a_mask_on_a_transparent_ground_is_as_on_black(diffuse, tmp_path):
    (folder := tmp_path / "masks").mkdir()
    mask = Image.new("RGBA", (64, 32), (255, 255, 255, 0))
    mask.paste((255, 255, 255, 255), (0, 0, 16, 32))
    mask.paste((255, 255, 255, 51), (16, 0, 32, 32))
    mask.save(folder / "a.png")
    ours = diffuse(dataset__mask_dir=folder, **ONE_STEP).run.dataloader.dataset[0]["mask"]
    torch.testing.assert_close(ours, torch.tensor([1.0] * 8 + [0.2] * 8 + [0.0] * 16).expand(16, 32))
