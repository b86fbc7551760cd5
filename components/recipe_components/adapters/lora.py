"""LoRA and DoRA, through peft."""

import json
import logging
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import nn

from recipe_components.adapters.files import load_adapter_weights, read_adapter_config
from recipe_components.adapters.merging import lora_layers
from recipe_components.models.blocks import callable_members, find_blocks
from recipe_components.models.info import ModelInfo
from recipe_components.models.names import matches, no_match, select, stock_name
from recipe_components.models.parts import lies_in, parts_of, select_in
from recipe_components.models.placement import value_of
from recipe_components.storage.shards import whole_for_setting
from recipe_components.traits import ADAPTER, FROZEN, QUANTIZED
from recipe_engine import Mesh, OptionError, Recipe, Stage, Transform
from recipe_engine.config.values import NameOrPath
from recipe_engine.mesh import DTYPES
from recipe_engine.rng import Generators, derive_seed

log = logging.getLogger(__name__)

_ALL_LINEAR = "all-linear"


class LoRA(Transform):
    """Freeze the model and train a low-rank update to some of its layers.

    Args:
        rank: 16 by default.
        alpha: The update is scaled by alpha / rank. Twice the rank by default.
        dropout: On the adapter's input. 0 by default.
        target_modules: Patterns for the layers to adapt. By default, every linear layer but the head, or of a
            diffusion model those in its blocks.
        exclude_modules: Patterns for layers among those to leave alone.
        modules_to_save: Modules to train in full and save with the adapter, such as `lm_head`.
        use_dora: Also learn the length of each weight row (DoRA).
        adapter_path: An adapter to start from, in a folder or on the hub. It supplies the options above; any that
            the recipe also sets, except dropout, must agree with it.
        dtype: The type of the adapter's weights. In bf16, small updates are rounded away.
    """

    stage = Stage.ADAPT
    provides = (FROZEN, ADAPTER)
    touches_weights = False

    def __init__(
        self,
        recipe: Recipe,
        seed: int,
        mesh: Mesh,
        rank: PositiveInt | None = None,
        alpha: PositiveInt | PositiveFloat | None = None,
        dropout: Annotated[float, Field(ge=0, lt=1)] | None = None,
        target_modules: Annotated[list[str], Field(min_length=1)] | str | None = None,
        exclude_modules: list[str] | None = None,
        modules_to_save: list[str] | None = None,
        use_dora: bool | None = None,
        adapter_path: NameOrPath | None = None,
        dtype: Literal["fp32", "bf16"] = "fp32",
    ) -> None:
        from peft import LoraConfig

        self.seed = seed
        self.device = mesh.device
        self.dtype = DTYPES[dtype]
        self.adapter_path, self.excluded = adapter_path, exclude_modules
        model = recipe.specs["model"].options if "model" in recipe.specs else {}
        if adapter_path and exclude_modules:
            raise OptionError("exclude_modules", "cannot change the adapter to start from. Remove it.")
        targets = [target_modules] if isinstance(target_modules, str) else target_modules
        self.targets = [] if targets in (None, [_ALL_LINEAR]) else list(targets or ())
        if adapter_path:
            self.config = read_adapter_config(adapter_path)
            _warn_of_another_commit(self.config, model)
            if self.config.use_dora and recipe.provides(QUANTIZED):
                raise OptionError(
                    "adapter_path", "holds DoRA, which needs the rows that `quantization` packs. Remove that."
                )
            _require_agreement(self.config, rank=rank, alpha=alpha, use_dora=use_dora, modules_to_save=modules_to_save)
            if self.targets and set(self.targets) != self.config.target_modules:
                raise OptionError("target_modules", "differs from that of the adapter to start from. Remove it.")
        else:
            rank = rank or 16
            self.config = LoraConfig(
                r=rank, lora_alpha=alpha or 2 * rank, use_dora=bool(use_dora), modules_to_save=modules_to_save
            )
        if dropout is not None:
            self.config.lora_dropout = dropout
        self.config.revision = model.get("revision")  # The run has set that to a hub model's commit.

    def apply(self, model: nn.Module) -> nn.Module:
        from peft import inject_adapter_in_model

        names = [name for name, _ in model.named_modules()]
        if self.adapter_path:
            self._require_head(model, Path(self.adapter_path))
        else:
            self._spell_out_parts(model, names)
            if not self.targets and ModelInfo(model).block_patterns:
                blocks = list(find_blocks(model))
                self.targets = [name for name in _linear_layers(model) if lies_in(name, blocks)]
            if self.excluded:
                self.config.exclude_modules = set(select_in(model, self.excluded, names, "exclude_modules"))
            # A head that no file has is of no use unless it is trained.
            if new := ModelInfo(model).new_modules:
                self.config.modules_to_save = list(dict.fromkeys([*(self.config.modules_to_save or ()), *new]))
        select(self.config.modules_to_save or (), names, "modules_to_save")
        if not self.adapter_path:
            self.config.target_modules = _for_peft(self.targets, model) or _ALL_LINEAR
            self.config.fan_in_fan_out = any(type(module).__name__ == "Conv1D" for module in model.modules())
        if type(model).__name__.endswith(("ForCausalLM", "LMHeadModel")):
            self.config.task_type = "CAUSAL_LM"
        elif type(model).__name__.endswith("ForSequenceClassification"):
            self.config.task_type = "SEQ_CLS"
        self.config.base_model_name_or_path = ModelInfo(model).name_or_path or None
        try:
            inject_adapter_in_model(self.config, model)
        except ValueError:
            select(self.targets, names, "target_modules")
            raise
        self._check_targets(names, [stock_name(name) for name in lora_layers(model)])
        return model

    def _require_head(self, model: Any, folder: Path) -> None:
        """Refuse an adapter that would leave a classifier with a random head, or with one for other labels."""
        saved = self.config.modules_to_save or ()
        new = ModelInfo(model).new_modules
        if missing := [name for name in new if not any(name.endswith(own) for own in saved)]:
            remedy = "Merge it with `recipe-run export --merge`, and start from that model."
            raise OptionError("adapter_path", f"holds no {missing[0]}, which this model needs trained. {remedy}")
        if new and (folder / "labels.json").is_file():
            labels = (folder / "labels.json").read_text(encoding="utf-8")
            if json.loads(labels) != list(model.config.id2label.values()):
                raise OptionError("adapter_path", f"was trained for other labels. Set dataset.labels to {labels}.")

    def _spell_out_parts(self, model: Any, names: list[str]) -> None:
        """peft knows only the model's own names. As a target, a part stands for its linear layers but the head."""
        if not (parts := parts_of(model)):
            return
        head = model.get_output_embeddings()
        linear = [name for name in _linear_layers(model) if model.get_submodule(name) is not head]
        layers = {part: [name for name in linear if lies_in(name, paths)] for part, paths in parts.items()}
        modules = {
            part: [
                own for path in paths if path in names for own, _ in callable_members(path, model.get_submodule(path))
            ]
            for part, paths in parts.items()
        }
        self.targets = [own for target in self.targets for own in layers.get(target) or [target]]
        if saved := self.config.modules_to_save:
            self.config.modules_to_save = [own for name in saved for own in modules.get(name) or [name]]

    def _check_targets(self, names: list[str], adapted: list[str]) -> None:
        """peft adapts the targets that it finds and says nothing of the rest."""
        for target in self.targets:
            # peft turns the name of an expert's matrix into the fused parameter that holds it.
            is_fused = self.config.target_parameters and target not in self.config.target_modules
            if any(matches(target, name) for name in adapted) or (is_fused and target.isidentifier()):
                continue
            if not any(matches(target, name) for name in names):
                raise no_match(target, names, "target_modules")
            raise OptionError("target_modules", f"has `{target}`, where no adapter was or could be put.")

    @torch.no_grad()
    def after_load(self, model: nn.Module) -> None:
        layers = lora_layers(model)
        if self.adapter_path:
            names = [name for name, _ in model.named_parameters() if ".lora_" in name or ".modules_to_save." in name]
            with whole_for_setting(model, names, self.device):
                load_adapter_weights(model, self.adapter_path)
        for name, layer in {} if self.adapter_path else layers.items():
            with whole_for_setting(
                layer, [key for key, _ in layer.named_parameters() if key.startswith("lora_")], self.device
            ):
                self._initialise(name, layer)
        for name, parameter in model.named_parameters():
            if "lora_" in name and parameter.dtype is not self.dtype:
                parameter.data = parameter.data.to(self.dtype)

    def _initialise(self, name: str, layer: Any) -> None:
        base, device = layer.get_base_layer(), self.device
        generators = Generators(device)
        with generators.preserved():
            generators.seed(derive_seed(self.seed, name))
            layer.reset_lora_parameters("default", True)
        for magnitude in layer.lora_magnitude_vector.values():
            # The update starts at zero, so each length starts as that of the base weight's row.
            weight = value_of(base.weight).to(device, torch.float32)
            rows = weight.T if getattr(layer, "fan_in_fan_out", False) else weight.flatten(1)
            magnitude.weight.copy_(torch.linalg.norm(rows, dim=1).view_as(magnitude.weight))


def _warn_of_another_commit(config: Any, model: dict[str, Any]) -> None:
    is_its_base = config.base_model_name_or_path == model.get("pretrained_model_name_or_path")
    if is_its_base and re.fullmatch("[0-9a-f]{40}", config.revision or "") and config.revision != model.get("revision"):
        log.warning(
            f"The adapter was trained on {config.base_model_name_or_path} at commit {config.revision}, and this run "
            "has another. To stay on that one, set it as model.revision."
        )


def _linear_layers(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]


def _for_peft(patterns: list[str], model: nn.Module) -> set[str]:
    """peft matches only the end of a layer's name, so any other pattern is spelt out as the layers that it covers."""
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)  # A quantized one has a flat weight.
        or (isinstance(weight := getattr(module, "weight", None), nn.Parameter) and weight.ndim >= 2)
    ]
    targets: set[str] = set()
    for pattern in patterns:
        covered = [name for name in layers if matches(pattern, name)]
        is_ending = all(f".{name}".endswith(f".{pattern}") for name in covered)
        targets.update([pattern] if is_ending else covered)
    return targets


def _require_agreement(config: Any, **options: Any) -> None:
    for option, value in options.items():
        stored = getattr(config, {"rank": "r", "alpha": "lora_alpha"}.get(option, option))
        if value is not None and value != stored:
            raise OptionError(option, f"is {value}, but the adapter to start from has {stored}. Remove it.")
