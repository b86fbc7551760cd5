"""A checked recipe, and the checked `_target_` nodes that it is made of."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from recipe_engine.bindings import from_components
from recipe_engine.config.axes import AXES
from recipe_engine.config.objects import Ready, is_label
from recipe_engine.config.rows import GivenRows
from recipe_engine.config.signatures import Signature, class_made_by, signature_of
from recipe_engine.config.targets import is_from_users_code, raised_at
from recipe_engine.config.traits import HOLDS_OUT, SPLIT_MODEL
from recipe_engine.config.tree import Node
from recipe_engine.declarations import TargetInfo
from recipe_engine.errors import (
    MORE_DETAIL,
    OptionError,
    RecipeError,
    TrainingError,
    file_problem,
    first_line,
    is_contact_lost,
    is_out_of_memory,
)


@dataclass
class Spec:
    """A target with its checked options, not yet built.

    Attributes:
        options: The options that the recipe sets, converted to the signature's types.
        written: The same, as plain data.
        kind: The class that the target makes. That of a factory with no annotation is known once it has been built.
    """

    path: str
    node: Node
    target_name: str
    target: Callable[..., Any]
    signature: Signature
    is_partial: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    written: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.kind = class_made_by(self.target) if self.instance is None else type(self.instance)
        self.info = TargetInfo(self.target)

    @property
    def instance(self) -> Any:
        """The component itself, if a Python program has given it ready made."""
        return self.target.instance if isinstance(self.target, Ready) else None

    @property
    def defaults(self) -> dict[str, Any]:
        return self.signature.defaults

    @property
    def settings(self) -> dict[str, Any]:
        """Every option's value: as the recipe sets it, or else its default."""
        return self.defaults | self.options

    @property
    def is_complete(self) -> bool:
        """A partial may leave more than its first argument to whoever calls it."""
        left = self.signature.options.keys() - self.defaults.keys() - self.options.keys()
        return not self.is_partial or len(left) <= 1

    @property
    def traits(self) -> tuple[str, ...]:
        """What the target provides. A factory also provides what the class that it makes does."""
        found = list(from_components("conventions:traits_of")(self))
        for owner in (self.target, self.kind):
            if callable(provides := TargetInfo(owner).provides):
                provides = provides(signature_of(owner).defaults | self.settings)  # type: ignore[arg-type]
            found += provides
        return tuple(dict.fromkeys(found))

    @property
    def needs(self) -> dict[str, str]:
        return {**TargetInfo(self.kind).needs, **self.info.needs}

    @property
    def conflicts(self) -> dict[str, str]:
        usual = from_components("conventions:conflicts_of")(self)
        return {**usual, **TargetInfo(self.kind).conflicts, **self.info.conflicts}

    @property
    def family(self) -> list["Spec"]:
        """This node, and all that are nested in it."""
        nested: list[Spec] = []
        map_specs(self.options, nested.append)
        return [self, *(member for spec in nested for member in spec.family)]

    def problems(self, recipe: "Recipe") -> Iterator[OptionError]:
        """Yield what the target says against its options."""
        if self.info.check_options:
            yield from self.info.check_options(self.settings, recipe)
        for rule in self.info.void_options:
            yield from rule.warnings(self.settings, self.defaults, recipe)

    def build(self, injected: Mapping[str, Any], built: dict[str, Any]) -> Any:
        """Call the target with its options and the injected arguments that it names. `built` gets every part."""
        # A partial's first argument is left for whoever calls it.
        wanted = list(self.signature.options)[self.is_partial :]
        arguments = {name: injected[name] for name in wanted if name in injected}
        arguments |= map_specs(self.options, lambda spec: spec.build(injected, built))
        if self.is_partial:
            return partial(self.target, **arguments) if arguments else self.target
        with self.blamed():
            built[self.path] = self.target(**arguments)
        self.kind = self.kind or type(built[self.path])
        return built[self.path]

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Give a refusal by this component, or an error of a library that it uses, its place in the recipe."""
        try:
            yield
        except OptionError as error:
            raise RecipeError(self.place(error)) from error
        except Exception as error:
            if isinstance(error, RecipeError | TrainingError) or is_out_of_memory(error) or is_contact_lost(error):
                raise
            if isinstance(error, ValueError):  # How torch and most libraries refuse an argument.
                cause = f"was refused: {first_line(error)} ({raised_at(error)})."
            else:
                cause = f"failed with {type(error).__name__}: {first_line(error)} ({raised_at(error)})."
            complaint = f"failed: {problem}" if (problem := file_problem(error)) else f"{cause} {MORE_DETAIL}"
            message = self.place(OptionError("", complaint))
            if isinstance(error, ValueError) or not is_from_users_code(error):
                raise RecipeError(message) from error
            # The user's program may be waiting to catch it, so only the command line makes a message of it.
            vars(error).setdefault("message_for_user", message)
            raise

    def place(self, error: OptionError) -> str:
        key = tuple(error.option.split("."))
        node = self.node.find(key) or self.node.find(key[:1]) or self.node
        return f"{node.origin}: {self.path}{'.' if error.option else ''}{error.option} {error.complaint}"


def map_specs(value: Any, convert: Callable[[Spec], Any]) -> Any:
    if isinstance(value, Spec):
        return convert(value)
    if type(value) is dict:
        return {name: map_specs(item, convert) for name, item in value.items()}
    return [map_specs(item, convert) for item in value] if type(value) is list else value


def split_of(slot: str) -> str:
    """Return the name under which a validation slot's results are logged."""
    return slot.replace("_dataset", "", 1)


@dataclass
class Recipe:
    """A recipe that has passed every check.

    Attributes:
        specs: The components that are on, by recipe path: "model", "callbacks.export".
        turned_off: The paths of slots that are off, whether or not a `when_off` node fills them.
        secrets: Values that are never saved, each with the environment variable that stands for it.
        axis_sizes: Those of `distributed`, with the left-over ranks given out.
        models: For each further model, a recipe that has just that model and its own transforms.
        model_version: The rules by which models are built. A run keeps those that it began with. Under 1, a wrapper
            is built as AutoModelForCausalLM makes it, peft chooses LoRA's targets, and experts are not quantized.
        is_stored: It is that of a run which is opened for its result, so the slots that only training needs are off.
    """

    path: Path
    seed: int
    output_dir: Path | None
    device: str
    precision: str
    import_paths: list[Path]
    specs: dict[str, Spec]
    turned_off: set[str]
    secrets: dict[str, str]
    axis_sizes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(AXES, 1))
    models: dict[str, "Recipe"] = field(default_factory=dict)
    accept_corrected_data: bool = False
    accept_changed_base: bool = False
    model_version: int = 2
    is_stored: bool = False

    @property
    def all_specs(self) -> dict[str, Spec]:
        """The specs of this recipe and of its further models, by recipe path."""
        return self.specs | {spec.path: spec for recipe in self.models.values() for spec in recipe.specs.values()}

    @property
    def objects(self) -> dict[str, Any]:
        """The targets that a saved recipe cannot name, by recipe path."""
        specs = (own for spec in self.all_specs.values() for own in spec.family)
        return {spec.path: spec.target for spec in specs if is_label(spec.target_name)}

    @property
    def given_rows(self) -> list[GivenRows]:
        options = (item for spec in self.all_specs.values() for own in spec.family for item in own.options.values())
        return [item for item in options if isinstance(item, GivenRows)]

    @property
    def is_of_frozen_model(self) -> bool:
        """Whether this is the recipe of an entry of `models`."""
        return any(spec.path.startswith("models.") for spec in self.specs.values())

    def provider(self, trait: str) -> Spec | None:
        return next((spec for spec in self.specs.values() if trait in spec.traits), None)

    def provides(self, trait: str) -> bool:
        return self.provider(trait) is not None

    def options_of(self, trait: str) -> dict[str, Any]:
        """Return the settings of the component that provides a trait, whichever slot holds it. Empty if none does."""
        return spec.settings if (spec := self.provider(trait)) else {}

    @property
    def splitting_axis(self) -> str | None:
        """The first kind of parallelism in use under which a rank does not work on a whole model alone."""
        return next((axis for axis, size in self.axis_sizes.items() if size > 1 and axis != "dp_replicate_size"), None)

    def mismatches(self) -> Iterator[tuple[Spec, str]]:
        """Yield each component that lacks a trait which it needs, or meets one that it conflicts with, and why."""
        providers = {trait: spec.path for spec in self.specs.values() for trait in spec.traits}
        if self.splitting_axis:
            providers[SPLIT_MODEL] = f"distributed.{self.splitting_axis}"
        for spec in self.specs.values():
            for trait, reason in spec.needs.items():
                if trait not in providers:
                    yield spec, f"needs {trait}: {reason}"
            for trait, reason in spec.conflicts.items():
                if providers.get(trait, spec.path) != spec.path:
                    yield spec, f"cannot be used with {providers[trait]}: {reason}"

    @property
    def validation_slots(self) -> list[str]:
        return [path for path in self.specs if path.startswith("validation_dataset")]

    @property
    def validated_slots(self) -> list[str]:
        """The validation slots, and the slot of any examples that the training set is to hold out."""
        family = self.specs["dataset"].family if "dataset" in self.specs else []
        holds_out = any(HOLDS_OUT in spec.traits for spec in family)
        return self.validation_slots + ([self.held_out_slot] if holds_out else [])

    @property
    def evaluator_names(self) -> list[str]:
        return [path.removeprefix("evaluators.") for path in self.specs if path.startswith("evaluators.")]

    @property
    def held_out_slot(self) -> str:
        """The name under which examples that the training set holds out are validated on."""
        return "validation_dataset_held_out" if "validation_dataset" in self.specs else "validation_dataset"
