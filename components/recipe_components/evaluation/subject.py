"""The model that a command or a program names, opened to be given rows."""

import gc
import hashlib
import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recipe_components.building import BuiltModel
from recipe_components.checkpoint.stored_run import StoredRun
from recipe_components.data.row_sets import RowSet
from recipe_components.evaluation.reading import CaseReader
from recipe_components.evaluation.sources import Rows, reading_options, rows_in
from recipe_components.evaluation.tasks import Labelling, Task, Writing
from recipe_components.generation.attachments import read_tools_file
from recipe_components.generation.choosing import Choice, if_memory_runs_out, open_model, run_named
from recipe_components.kernels.kernels import threads_within_quota
from recipe_components.lm import GenerationSettings
from recipe_components.prompting_options import Options, flag_of
from recipe_components.traits import DENOISER
from recipe_engine import OptionError, RecipeError
from recipe_engine.assemble import Assembler
from recipe_engine.config.dotted import dotted
from recipe_engine.config.saved import read_saved
from recipe_engine.declarations import DatasetInfo
from recipe_engine.errors import some
from recipe_engine.files import with_home
from recipe_engine.rng import Generators

log = logging.getLogger(__name__)


class Subject:
    """Its weights are loaded only by `trained` and `base`, so that bad rows are refused before that."""

    def __init__(self, model: str | Path | StoredRun, options: Options, stack: ExitStack) -> None:
        self.options, self.name = options, model.typed if isinstance(model, StoredRun) else model
        step = None if options.step is None else str(options.step)
        choice = Choice(Path(self.name), step, options.device, options.accept_changed_base, options.trust_remote_code)
        self.run = model if isinstance(model, StoredRun) else run_named(choice)
        if self.run and self.run.recipe.provides(DENOISER):
            raise RecipeError(f"{self.name} draws, and does not reply to rows. Use `recipe-run generate --prompt`.")
        self.stack, self.weights = stack, stack.enter_context(ExitStack())
        self.models = open_model(choice, self.run, self.weights)
        self.mesh, self.is_classifier = self.models.mesh, self.models.is_classifier
        self.adapted: BuiltModel | None = None
        if self.models.tokenizer is None:
            raise RecipeError(f"{self.name} has no tokenizer, so it takes no text. Load the model in Python.")

    def task(self, takes_texts: bool = False) -> Task:
        own, models = self.options, self.models
        batch_size = own.batch_size or GenerationSettings.batch_size
        if self.is_classifier:
            for flag in (flag for flag in ("system", "temperature", "tools", "stop", "plain") if vars(own)[flag]):
                raise RecipeError(f"--{flag} is for a model that writes, and this is a classifier. Leave it out.")
            return Labelling(models.tokenizer, models.max_length, batch_size)
        tools, prompting = read_tools_file(with_home(own.tools)) if own.tools else None, models.prompting
        reader = CaseReader(prompting, models.tokenizer, models.processor, own.plain, own.system, tools, takes_texts)
        settings = GenerationSettings(
            own.max_new_tokens, own.temperature, models.stop_tokens, batch_size, prompting.context
        )
        return Writing(reader, settings, own.stop_strings)

    def rows(self, data: Rows, text_unit: str = "paragraph") -> RowSet:
        like, prompting = reading_options(self.run.recipe) if self.run else {}, self.models.prompting
        columns = dict(self.options.columns or {})
        like |= {"encoding": self.options.encoding, "field": self.options.field}
        if columns and prompting.format:
            log.warning(
                "--columns takes the place of the data's `format`, so the prompts are not worded as in training."
            )
        if self.is_classifier:
            like |= {f"{name}_field": columns.pop(name) for name in ("text", "label") if name in columns}
        shapes = prompting.reader(columns)
        if not shapes.shapes or (self.is_classifier and columns):
            known = "text and label" if self.is_classifier else "one shape, as in question=title answer=body"
            raise RecipeError(f"--columns: {', '.join(columns)} cannot be made. Name the fields of {known}.")
        try:
            return rows_in(data, shapes, like, self.models.processor is not None, text_unit)
        except OptionError as error:
            raise RecipeError(f"--data {error.complaint}") from error

    def validation_data(self) -> tuple[Any, str]:
        """Build the run's first validation set, and return it with its slot."""
        if not (self.run and self.run.recipe.validated_slots):
            lack = "has no validation data" if self.run else "is not a run, so it has no validation data"
            saved = dotted(read_saved(self.run.folder / "recipe.yaml")) if self.run else {}
            paths = [path for key, path in saved.items() if re.fullmatch(r"evaluators\.[^.]+\.(path|rows)", key)]
            hint = f" Its evaluators read {some(paths)}." if paths else ""
            raise RecipeError(f"{self.name} {lack}. Name the rows to evaluate on with --data FILE.{hint}")
        recipe, scratch = self.run.recipe, Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        parts, slot = Assembler(recipe, self.mesh, scratch), recipe.validated_slots[0]
        parts.injected |= {"tokenizer": self.models.tokenizer, "processor": self.models.processor}
        parts.inject_model_context()
        try:
            if slot not in recipe.specs or self.is_classifier:  # A classifier's labels are those of its training data.
                parts.injected["training_data"] = parts.build("dataset")
            dataset = (
                parts.build(slot) if slot in recipe.specs else DatasetInfo(parts.injected["training_data"]).held_out
            )
        except RecipeError as error:
            raise RecipeError(*error.problems, "To evaluate on other rows, name them with --data FILE.") from error
        if (
            DatasetInfo(dataset).fingerprint
            not in (None, (hashes := self.run.summary.get("data_hashes", {})).get(slot))
            and slot in hashes
        ):
            log.warning(f"{slot} has changed since the run, so these are not the rows that it validated on.")
        return dataset, slot

    @contextmanager
    def trained(self) -> Iterator[nn.Module]:
        module = self.models.trained()
        self.adapted = built if (built := BuiltModel.of(module)).adapter_configs else None
        yield module

    def require_base(self) -> None:
        if not (self.models.base or self.models.has_adapter):
            remedy = "Name its run, or evaluate the base on the same --data."
            raise RecipeError(f"--base: {self.name} is a whole model, which does not hold its base. {remedy}")

    @contextmanager
    def base(self) -> Iterator[nn.Module]:
        """Turn the trained model's adapter off. If it has none, let go of it and load the base."""
        if self.adapted:
            with self.adapted.adapter(None):
                yield self.adapted.module
        else:
            assert self.models.base
            self.weights.close()
            gc.collect()
            yield self.models.base()

    def identity(self) -> dict[str, Any]:
        """Return all that a reply depends on besides its row, by the flag that sets it."""
        folder, own = self.models.folder, vars(self.options)
        files = sorted(folder.iterdir()) if folder and folder.is_dir() else [folder] if folder else []
        stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if _is_of_model(file)]
        flags = {flag_of(key): own[key] for key in _CHANGE_REPLIES}
        flags["--tools"] = own["tools"] and read_tools_file(with_home(own["tools"]))
        return {"model": hashlib.sha256(repr(stamps).encode()).hexdigest() if stamps else str(self.name), **flags}


_CHANGE_REPLIES = ("max_new_tokens", "temperature", "seed", "stop", "system", "plain", "columns")


def _is_of_model(file: Path) -> bool:
    return file.suffix in (".safetensors", ".bin", ".gguf", ".jinja", ".distcp", ".json") and file.name[0] != "."


@contextmanager
def opened(model: str | Path | StoredRun, options: Options) -> Iterator[Subject]:
    threads = torch.get_num_threads()
    torch.set_num_threads(threads_within_quota())
    with ExitStack() as stack, if_memory_runs_out("Lower --batch-size or --max-new-tokens"):
        stack.callback(torch.set_num_threads, threads)
        subject = Subject(model, options, stack)
        stack.enter_context(Generators(subject.mesh.device).preserved())
        yield subject
