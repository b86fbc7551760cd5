"""A checked recipe, and the checked `_target_` nodes that it is made of."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from recipe_engine.config.axes import AXES
from recipe_engine.config.signatures import REQUIRED, Signature
from recipe_engine.config.targets import raised_at
from recipe_engine.config.traits import COMPENSATED, CONFLICTS_OF_LIBRARIES, LOCAL_STEPS
from recipe_engine.config.tree import Node
from recipe_engine.errors import OptionError, RecipeError, first_line


@dataclass
class Spec:
    """A target with its checked options, not yet built.

    Attributes:
        options: The options that the recipe sets, converted to the signature's types.
        written: The same, as plain data.
    """

    path: str
    node: Node
    target_name: str
    target: Callable[..., Any]
    signature: Signature
    is_partial: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    written: dict[str, Any] = field(default_factory=dict)

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: item.default for name, item in self.signature.options.items() if item.default is not REQUIRED}

    @property
    def is_complete(self) -> bool:
        """A partial may leave more than its first argument to whoever calls it."""
        left = self.signature.options.keys() - self.defaults.keys() - self.options.keys()
        return not self.is_partial or len(left) <= 1

    @property
    def traits(self) -> tuple[str, ...]:
        """What the target provides, which may be a function of its options."""
        provides = getattr(self.target, "provides", ())
        own = provides(self.defaults | self.options) if callable(provides) else provides
        # The name that libraries of optimizers have for it.
        return (*own, COMPENSATED) if self.options.get("kahan_sum") else tuple(own)

    @property
    def conflicts(self) -> dict[str, str]:
        library = str(getattr(self.target, "__module__", "")).partition(".")[0]
        return {**CONFLICTS_OF_LIBRARIES.get(library, {}), **getattr(self.target, "conflicts", {})}

    @property
    def family(self) -> list["Spec"]:
        """This node, and all that are nested in it."""
        nested: list[Spec] = []
        map_specs(self.options, nested.append)
        return [self, *(member for spec in nested for member in spec.family)]

    def build(self, offers: Mapping[str, Any], built: dict[str, Any]) -> Any:
        """Call the target with its options and the offers that it names. `built` gets every part, by recipe path."""
        # A partial's first argument is left for whoever calls it.
        wanted = list(self.signature.options)[self.is_partial :]
        arguments = {name: offers[name] for name in wanted if name in offers}
        arguments |= map_specs(self.options, lambda spec: spec.build(offers, built))
        if self.is_partial:
            return partial(self.target, **arguments) if arguments else self.target
        with self.blamed():
            built[self.path] = self.target(**arguments)
        return built[self.path]

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Give a refusal by this component its place in the recipe."""
        try:
            yield
        except OptionError as error:
            raise RecipeError(self.place(error)) from error
        except ValueError as error:  # How torch and most libraries refuse an argument.
            complaint = f"was refused: {first_line(error)} ({raised_at(error)})."
            raise RecipeError(self.place(OptionError("", complaint))) from error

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
    """The name under which a validation slot's results are logged."""
    return slot.replace("_dataset", "", 1)


@dataclass
class Recipe:
    """A recipe that has passed every check.

    Attributes:
        specs: The components that are on, by recipe path: "model", "callbacks.export".
        turned_off: The paths of slots that are off, whether or not a stand-in fills them.
        secrets: Values that are never saved, each with the environment variable that stands for it.
        axis_sizes: Those of `distributed`, with the left-over ranks given out.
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

    def provides(self, trait: str) -> bool:
        return any(trait in spec.traits for spec in self.specs.values())

    @property
    def round_length(self) -> int | None:
        optimizer = self.specs["optimizer"]
        return (optimizer.defaults | optimizer.options)["inner_steps"] if LOCAL_STEPS in optimizer.traits else None

    @property
    def validation_slots(self) -> list[str]:
        return [path for path in self.specs if path.startswith("validation_dataset")]

    @property
    def validated_slots(self) -> list[str]:
        """Those, and the slot of any examples that the training set is to hold out."""
        family = self.specs["dataset"].family if "dataset" in self.specs else []
        holds_out = any(
            spec.options.get(key) for spec in family for key in ("validation_fraction", "validation_tokens")
        )
        return self.validation_slots + [self.held_out_slot] * holds_out

    @property
    def held_out_slot(self) -> str:
        """The name under which examples that the training set holds out are validated on."""
        return "validation_dataset_held_out" if "validation_dataset" in self.specs else "validation_dataset"
