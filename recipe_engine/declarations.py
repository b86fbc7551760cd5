"""The optional attributes of a component, each with its type, its meaning and its default.

A component has any of them or none, and needs no base class. `DatasetInfo(dataset).lengths` reads one.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from recipe_engine.errors import OptionError
from recipe_engine.protocols import Batch, Purpose, Span
from recipe_engine.void import Void


class Declarations:
    """A view of a component. Where it lacks an attribute that a subclass lists, the subclass's value stands."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getattribute__(self, name: str) -> Any:
        own = super().__getattribute__(name)
        return own if name.startswith("_") else getattr(self._owner, name, own)


class LeftOut(str):
    """An option's default, where it means more than the same word would in a recipe."""


class ContextLength(NamedTuple):
    """How many tokens a model was made to see at once. It is strict if the model cannot run on more at all."""

    tokens: int
    is_strict: bool


class BaseIdentity(NamedTuple):
    """A pretrained model's name and revision as a recipe gives them, with its hub commit or its folder's hash."""

    name: str
    revision: str | None = None
    commit: str | None = None
    fingerprint: str | None = None


class TargetInfo(Declarations):
    """What the class or function of a `_target_` declares, so that `check` need not build it.

    Attributes:
        provides: The traits that other components ask about, or a static method that gives them from the options.
        needs: Traits that some component must provide, each with the reason that the user sees.
        conflicts: Traits that no other component may provide, each with the reason.
        check_options: A static method of the options and the recipe, which yields each problem. A `NoEffect` among
            them is only a warning.
        void_options: Rules for the options that another setting leaves without effect. Each gives a `NoEffect`.
        check_device: A static method of the options and a device's type, which yields what cannot run there.
        check_models: A static method of the options, the recipe, the tokenizer and the training data. It is called
            before any entry of `models` is loaded, and raises a `RecipeError` for one that does not suit.
        loads_models: For an objective, a static method that gives, from the options, the entries of `models` that the
            run is not to load. `with load_model(name)` then holds one for as long as the objective needs it.
        free_on_resume: The options that may change when a run resumes.
        default_targets: For an objective, the targets of other slots where the recipe names none.
        needs_source: A recipe must give it either `path` or `rows`.
        extra_by_module: The optional libraries that it imports, each with the extra that installs it.
        context_length: For a model, a static method that gives its `ContextLength` from the options, if it has one.
        identify: For a model, a static method that gives its `BaseIdentity` from the options. A run stays on that.
        own_tokenizer: For a further model that is given texts, and not the run's tokens, a static method that gives
            the tokenizer to build it with, from its recipe.
        do_without_base: For a model, a static method of the recipe and a run's folder. If the base is gone and that
            run's checkpoints need none, it changes the recipe's options to suit, and returns True.
        starting_point: For a checkpointer, a static method of the options. It gives the manifest and the place of the
            checkpoint elsewhere that a run with none of its own would start from.
    """

    provides: Sequence[str] | Callable[[Mapping[str, Any]], Sequence[str]] = ()
    needs: Mapping[str, str] = {}
    conflicts: Mapping[str, str] = {}
    check_options: Callable[..., Iterable[OptionError]] | None = None
    void_options: Sequence[Void] = ()
    check_device: Callable[[Mapping[str, Any], str], Iterable[OptionError]] | None = None
    check_models: Callable[..., None] | None = None
    loads_models: Callable[[Mapping[str, Any]], Collection[str]] | None = None
    free_on_resume: Sequence[str] = ()
    default_targets: Mapping[str, str] = {}
    needs_source: bool = False
    extra_by_module: Mapping[str, str] = {}
    context_length: Callable[[Mapping[str, Any]], ContextLength | None] | None = None
    identify: Callable[[Mapping[str, Any]], BaseIdentity | None] | None = None
    own_tokenizer: Callable[..., Any] | None = None
    do_without_base: Callable[..., bool] | None = None
    starting_point: Callable[[Mapping[str, Any]], tuple[Mapping[str, Any], object] | None] | None = None


class TransformInfo(Declarations):
    """What a transform declares to the builder.

    Attributes:
        purposes: Those that it is applied for. By default, those of its slot's default target, or else all.
        touches_weights: Whether it may read or set a base weight in place, so that an export must load them all.
    """

    purposes: Collection[Purpose] | None = None
    touches_weights: bool = True


class ObjectiveInfo(Declarations):
    """What an objective may declare.

    Attributes:
        keeps_examples_apart: Its inputs tell packed examples apart, so the executor is to pass them on as they are.
    """

    keeps_examples_apart: bool = False


class CallbackInfo(Declarations):
    """What a callback may declare.

    Attributes:
        surrounds_groups: Its `around_microbatch` may go once around several micro-batches, which under swap go
            through each block together. Otherwise they go one at a time. It is asked at each step.
        precedes_placement: Its hooks are called before those of the transforms that place the weights, so that its
            `on_start` has the memory which they are about to fill.
    """

    surrounds_groups: bool = False
    precedes_placement: bool = False


class DatasetInfo(Declarations):
    """What a data set may have besides `__len__` and `__getitem__`.

    Attributes:
        fingerprint: A hash of the examples. A resume on other data is then refused.
        lengths: The tokens of each example, so that packing and planning need not read them all.
        summary: A line that is shown before training.
        warnings: Further lines that are shown as warnings.
        sequence_length: The number of label tokens, if every example has the same.
        stop_tokens: The tokens that its replies end with.
        prompt_style: What its prompts have in common, as plain data. The run's summary keeps it for `generate`.
        held_out: A data set to validate on.
        collate: Makes a batch from a list of examples, if the recipe names no `collate_fn`.
    """

    fingerprint: object = None
    lengths: Sequence[int] | None = None
    summary: str | None = None
    warnings: Sequence[str] = ()
    sequence_length: int | None = None
    stop_tokens: Sequence[int] = ()
    prompt_style: Mapping[str, Any] = {}
    held_out: Any = None
    collate: Callable[[list[Any]], Batch] | None = None


class LoaderInfo(Declarations):
    """What a data loader may have besides `__len__` and `read`.

    Attributes:
        dataset: The data set that it reads.
        unit: What its length and the batch sizes count.
        may_pad: Whether a micro-batch may be as large as its longest example times their number.
        lengths_in: Gives the tokens of each of a span's examples, or None if they are not known.
        image_counts_in: Gives their images in the same way.
    """

    dataset: Any = None
    unit: str = "examples"
    may_pad: bool = True
    lengths_in: Callable[[Span], list[int] | None] | None = None
    image_counts_in: Callable[[Span], list[int] | None] | None = None


class SchedulerInfo(Declarations):
    """What a step scheduler may have besides `steps` and `due`.

    Attributes:
        is_save_a_precaution: Nobody has asked for the save that is due, so it is kept only until there is a newer one.
        skipped_by: Gives the ranges of steps, such as "7-9", whose data is left out up to a step.
        updates_per_batch: How many steps in a row get the same examples.
    """

    is_save_a_precaution: bool = False
    skipped_by: Callable[[int], list[str]] | None = None
    updates_per_batch: int = 1


class CheckpointerInfo(Declarations):
    """What a checkpointer may have besides `save` and `restore`.

    Attributes:
        run_id: Stays the same when the run resumes, and differs in a run that only starts from it.
    """

    run_id: str | None = None
