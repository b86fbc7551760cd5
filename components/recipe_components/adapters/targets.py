"""Chooses what LoRA adapts where peft's own choice would be wrong: in mixtures of experts, hybrids and wrappers."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from torch import nn

from recipe_components.adapters.expert_names import FUSED, named_by_parts
from recipe_components.adapters.spelling import spellings
from recipe_components.models.experts import can_run, expert_stacks
from recipe_components.models.info import ModelInfo, head_of
from recipe_components.models.layers import bypassed_layers, has_matrix, is_linear
from recipe_components.models.names import ends_with, matches, no_match
from recipe_components.models.parts import lies_in, parts_of, without_towers
from recipe_components.models.routers import router_names
from recipe_components.models.wrappers import beside_language_model, towers_of
from recipe_engine import OptionError

log = logging.getLogger(__name__)

_BYPASSED = "the model may multiply by their weights without calling them, which would skip the adapter"
_GROUPED = "each holds several matrices, which peft would take for one"
_LOST = "peft would not find their adapter in its file, under any name"
_BY_MODEL_TYPE: dict[str, tuple[tuple[str, ...], str]] = {
    **dict.fromkeys(
        ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"),
        ((".out_proj", ".conv1d"), "peft refuses an adapter on them in this kind of model"),
    ),
    "reformer": (("",), "its reversible blocks find no gradient after a frozen embedding"),
    "rwkv": ((".attention.output", ".feed_forward.value"), "transformers rescales their weights, and not an adapter"),
}
_NO_DORA = "peft's files have no place for DoRA on fused experts or on a router"
_NO_DROPOUT = "peft.dropout cannot reach their input"
_OF_OPTIONS = {_NO_DORA, _NO_DROPOUT}


@dataclass
class Targets:
    """Full names, as peft's config takes them.

    Attributes:
        doubled: The stacks that were named as two matrices, and so get twice the rank and alpha.
    """

    modules: list[str] = field(default_factory=list)
    parameters: list[str] = field(default_factory=list)
    doubled: list[str] = field(default_factory=list)


def needs_choosing(model: nn.Module) -> bool:
    """A model that names its blocks, as a diffusion model does, has the layers in those adapted."""
    is_special = expert_stacks(model) or router_names(model) or _unfit_layers(model) or towers_of(model)
    return bool(is_special) and not ModelInfo(model).block_patterns


def _unfit_layers(model: nn.Module) -> dict[str, str]:
    """Return the layers that cannot take an adapter, each with the reason."""
    modules, kind = dict(model.named_modules()), getattr(ModelInfo(model).config, "model_type", "")
    endings, reason = _BY_MODEL_TYPE.get(kind, ((), ""))
    keys = {f"{name}.lora_A.weight": name for name, module in modules.items() if is_linear(module)}
    return {
        **{keys[key]: _LOST for key, spelling in spellings(model, keys).items() if spelling is None},
        **{name: reason for name in modules if name.endswith(endings)},
        **{name: _GROUPED for name, own in modules.items() if type(own).__name__.endswith("GroupedLinear")},
        **dict.fromkeys(bypassed_layers(model), _BYPASSED),
    }


class TargetChooser:
    """By default, every linear layer and every stack of experts, but not the head or the routers.

    Args:
        excluded: The names of layers and stacks to leave alone.
    """

    def __init__(self, model: nn.Module, excluded: Collection[str], use_dora: bool, has_dropout: bool) -> None:
        self.model, self.routers, self.stacks = model, router_names(model), expert_stacks(model)
        outside = [*excluded, *beside_language_model(model)]
        layers = {name: own for name, own in model.named_modules() if is_linear(own) or has_matrix(own)}
        self.layers = {name: own for name, own in layers.items() if not lies_in(name, outside)}
        self.candidates = [*self.layers, *(name for name in self.stacks if not lies_in(name, outside))]
        self.candidates = [name for name in self.candidates if f"{name}.weight" not in self.stacks]
        self.obstacles = _unfit_layers(model)
        for name in filter(self._is_parameter, self.candidates):
            is_ours = name in self.stacks and can_run(model.get_submodule(name.rpartition(".")[0]))
            if use_dora or (has_dropout and not is_ours):
                self.obstacles[name] = _NO_DORA if use_dora else _NO_DROPOUT

    def choose(self, patterns: Sequence[str]) -> Targets:
        doubled: list[str] = []
        wanted = (
            self._named(self._spelt_out(patterns), doubled)
            if patterns
            else set(filter(self._is_usual, self.candidates))
        )
        chosen = [name for name in self.candidates if name in wanted and name not in self.obstacles]
        for reason in dict.fromkeys(self.obstacles[name] for name in sorted(wanted & self.obstacles.keys())):
            kinds = ", ".join(sorted({kind_of(name) for name in wanted if self.obstacles.get(name) == reason}))
            if not chosen:
                raise OptionError(
                    "", f"cannot adapt {kinds}, because {reason}. Name other layers, or train without it."
                )
            level = logging.WARNING if patterns or reason in _OF_OPTIONS else logging.INFO
            log.log(level, f"peft leaves {kinds} alone, because {reason}.")
        parameters = [name for name in chosen if self._is_parameter(name)]
        return Targets(
            [name for name in chosen if name not in parameters],
            [name if name in self.stacks else f"{name}.weight" for name in parameters],
            [name for name in doubled if name in chosen],
        )

    def _spelt_out(self, patterns: Sequence[str]) -> list[str]:
        """A part of a model that sees images stands for its usual layers."""
        usual = list(filter(self._is_usual, self.candidates))
        parts = {part: [name for name in usual if lies_in(name, own)] for part, own in parts_of(self.model).items()}
        if not (present := without_towers(self.model, patterns, [*dict(self.model.named_modules()), *self.stacks])):
            raise OptionError("target_modules", "names only the model's towers, which text does not pass through.")
        return [own for pattern in present for own in parts.get(pattern) or [pattern]]

    def _named(self, patterns: Sequence[str], doubled: list[str]) -> set[str]:
        covered = {pattern: {name for name in self.candidates if self._covers(pattern, name)} for pattern in patterns}
        for stack, parts in named_by_parts(patterns, (own for own in self.candidates if own in self.stacks)).items():
            for pattern in (item for item in patterns if any(ends_with(item, part) for part in parts)):
                covered[pattern].add(stack)
            doubled += [stack] if len(parts) > 1 else []
        for pattern, names in covered.items():
            reasons = {self.obstacles.get(name) for name in names}
            if not names:
                self._refuse_unmatched(pattern)
            elif reasons <= _OF_OPTIONS:
                raise OptionError("target_modules", f"has `{pattern}`, but {reasons.pop()}. Remove one of the two.")
        return set().union(*covered.values())

    def _covers(self, pattern: str, name: str) -> bool:
        """A pattern for a whole block covers its usual layers. A router or a convolution must itself be named."""
        if self._is_usual(name):
            return matches(pattern, name)
        own = [name, f"{name}.weight", *(router for router in self.routers if lies_in(name, [router]))]
        return any(ends_with(pattern, path) for path in own)

    def _refuse_unmatched(self, pattern: str) -> None:
        if any(pattern in parts for parts in FUSED["gate_up_proj"]) and self.stacks:
            problem = f"has `{pattern}`, which is half of the experts' gate_up_proj."
            raise OptionError("target_modules", f"{problem} Name that, or `experts`.")
        names = [*(name for name, _ in self.model.named_modules()), *self.stacks]
        if not any(matches(pattern, name) for name in names):
            raise no_match(pattern, names, "target_modules")
        raise OptionError("target_modules", f"has `{pattern}`, where no adapter was or could be put.")

    def _is_usual(self, name: str) -> bool:
        layer = self.layers.get(name)
        if layer is None or lies_in(name, self.routers):
            return name in self.stacks
        return is_linear(layer) and layer is not head_of(self.model)

    def _is_parameter(self, name: str) -> bool:
        """A router that returns its choices is no layer that peft can wrap, so its weight is adapted."""
        return name in self.stacks or (name in self.routers and type(self.layers[name]) is not nn.Linear)


def kind_of(name: str) -> str:
    """Return what the same layer of every block is called, such as `self_attn.q_proj`."""
    parts = name.removesuffix(".weight").split(".")
    numbered = [at for at, part in enumerate(parts[:-1]) if part.isdigit()]
    return ".".join(parts[numbered[-1] + 1 :] if numbered else parts[-1:])
