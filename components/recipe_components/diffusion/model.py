"""A pipeline's denoiser as the model that is trained."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from recipe_components.diffusion.family import Family
from recipe_components.diffusion.image_families import SD3, SDXL, Chroma, Flux, HiDream, Lumina2
from recipe_components.diffusion.pipeline_files import NAME, PipelineFiles
from recipe_components.diffusion.processes import Flow
from recipe_components.diffusion.video_families import Cosmos, CosmosPredict2, HunyuanVideo, LTXVideo, Wan
from recipe_components.models.hub import VOID_REVISION
from recipe_components.models.identity import identify_model
from recipe_components.models.on_meta import built_on_meta
from recipe_components.models.weights import Weights, load_weights
from recipe_components.storage.safetensors_files import index_safetensors
from recipe_components.storage.tensor_files import StoredTensor
from recipe_components.traits import ADAPTER, DENOISER, DENOISING
from recipe_engine import Mesh, OptionError, Recipe, Void
from recipe_engine.config.values import NameOrPath
from recipe_engine.declarations import BaseIdentity
from recipe_engine.errors import some

log = logging.getLogger(__name__)

FAMILIES = (Flux, Chroma, SD3, SDXL, Lumina2, HiDream, Wan, LTXVideo, HunyuanVideo, Cosmos, CosmosPredict2)


class DiffusionModel:
    """The denoiser of a diffusers pipeline. It is built on meta, and its weights are read one tensor at a time.

    Args:
        pretrained_model_name_or_path: A pipeline in diffusers' layout, on the hub or in a folder.
        family: The dotted path of a `Family`. By default, the one of ours that the pipeline's class names.
        config: Settings of the denoiser's config to change.
        random_weights: Train the denoiser from scratch. That is also so with no pipeline.
        components: For parts of the pipeline, such as `vae`, a repository or folder to take them from instead.
        prediction_type: In place of that of the pipeline's scheduler, for a model that is not a flow.
        revision: A branch, tag or commit on the hub.
        cache_dir: Where downloads are kept.
    """

    provides = (DENOISER,)
    needs: ClassVar = {DENOISING: "set objective._target_ to recipe_components.diffusion.Denoising."}
    extra_by_module: ClassVar = {"diffusers": "diffusion"}
    free_on_resume = ("cache_dir",)
    void_options = (
        VOID_REVISION,
        Void(
            "random_weights",
            when=lambda options, recipe: not options[NAME],
            reason="without a pipeline, since the weights are random anyway. Remove it.",
        ),
    )

    def __init__(
        self,
        processor: Family,
        mesh: Mesh,
        pretrained_model_name_or_path: NameOrPath | None = None,
        family: Callable[..., Family] | None = None,
        config: dict[str, Any] | None = None,
        random_weights: bool = False,
        components: dict[str, NameOrPath] | None = None,
        prediction_type: Literal["epsilon", "v_prediction"] | None = None,
        revision: str | None = None,
        cache_dir: Path | None = None,
        reads_weights: bool = True,
    ) -> None:
        # Most options have gone into the family, which the data has needed before the model.
        self.device = mesh.device
        build = partial(processor.denoiser_class.from_config, processor.config)
        is_drawn = random_weights or not pretrained_model_name_or_path
        self.module = build() if is_drawn and reads_weights else built_on_meta(build)
        self.weights: Weights | None = None
        if reads_weights and not is_drawn:
            self.weights = _FileWeights(self.module, processor.files.weights(processor.denoiser))
        wide = set(self.module._keep_in_fp32_modules or ())
        for name, parameter in self.module.named_parameters():
            parameter.data = parameter.data.to(mesh.dtype if wide.isdisjoint(name.split(".")) else torch.float32)
        self.module.name_or_path = "" if is_drawn else pretrained_model_name_or_path
        self.module.block_patterns = processor.blocks
        processor.adapt(self.module)

    def load(self, model: nn.Module) -> None:
        if self.weights:
            load_weights(model, self.weights, self.device)

    @staticmethod
    def identify(options: Mapping[str, Any]) -> BaseIdentity | None:
        return identify_model(options, "model_index.json", ("transformer", "unet"))

    @staticmethod
    def make_processor(recipe: Recipe) -> Family:
        options = recipe.specs["model"].settings
        files = None
        if name := options[NAME]:
            files = PipelineFiles(
                name,
                options["revision"],
                options["cache_dir"],
                options["components"] or {},
                recipe.specs["model"].blamed,
            )
        kind = options["family"].build({}, {}) if options["family"] else _family_of(files)
        family = kind(files, options["config"] or {}, options["prediction_type"])
        process = family.process  # Now, so that a scheduler that does not fit is refused before anything is encoded.
        if options["prediction_type"] and isinstance(process, Flow):
            raise OptionError("prediction_type", f"has no meaning for {type(family).__name__}, a flow. Remove it.")
        return family

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        if not (options[NAME] or options["family"]):
            yield OptionError("", f"needs {NAME}, or family: recipe_components.diffusion.Pixels to start from nothing.")
        adapter = recipe.options_of(ADAPTER)
        for option in ("modules_to_save", "use_dora", "adapter_path"):
            if adapter.get(option):
                yield OptionError(
                    "", f"keeps adapters in diffusers' format, which peft.{option} does not fit. Remove it."
                )
        for axis in ("tp_size", "pp_size", "ep_size"):
            if recipe.axis_sizes[axis] > 1:
                yield OptionError("", f"is a denoiser, which distributed.{axis} cannot share out. Use dp_shard_size.")


def _family_of(files: PipelineFiles | None) -> Any:
    by_pipeline, name = {family.pipeline: family for family in FAMILIES}, files and files.index.get("_class_name")
    if name not in by_pipeline:
        remedy = "For another, write a Family and name it in model.family."
        raise OptionError(NAME, f"is a {name}. The known pipelines are {', '.join(by_pipeline)}. {remedy}")
    return by_pipeline[name]


class _FileWeights:
    def __init__(self, model: nn.Module, files: Sequence[Path]) -> None:
        self.stored = {name: item for file in files for name, item in index_safetensors(file).items()}
        expected = model.state_dict()
        if missing := [name for name in expected if name not in self.stored]:
            raise OptionError("", f"has files that lack {len(missing)} of its weights: {some(missing)}.")
        if misfits := [name for name, item in expected.items() if tuple(item.shape) != self.stored[name].shape]:
            raise OptionError("", f"has a config that does not fit its files, in which {some(misfits)} differ.")
        harmless = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
        if unused := [
            name for name in self.stored.keys() - expected.keys() if not any(re.search(rule, name) for rule in harmless)
        ]:
            log.warning(f"{type(model).__name__} has no use for these tensors in its files: {some(sorted(unused))}.")

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def read(self, name: str) -> Tensor:
        return self.stored[name].read()

    def locate(self, name: str) -> StoredTensor:
        return self.stored[name]
