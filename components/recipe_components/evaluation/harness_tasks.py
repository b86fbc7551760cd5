"""Finds and loads the tasks of lm-evaluation-harness, and refuses those that cannot or may not run here."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import datasets
import yaml
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from recipe_engine import RecipeError
from recipe_engine.errors import MORE_DETAIL, first_line, is_out_of_memory, some, suggest
from recipe_engine.files import with_home

if TYPE_CHECKING:
    from recipe_components.evaluation.harness import Benchmark

log = logging.getLogger(__name__)

_FILE_READERS = ("json", "csv", "parquet", "arrow", "text")
_FOLLOWED = ("until", "max_gen_toks", "do_sample", "temperature")
_NARROW_DRAWS = ("top_p", "top_k", "min_p")


class _Unknown(RecipeError):
    """No task has that name, among those that have been indexed."""


def load_tasks(benchmark: "Benchmark", generation: Mapping[str, Any]) -> dict[str, Any]:
    """Return the tasks and groups by name, as the harness's `evaluate` takes them."""
    folders = [with_home(folder) for folder in benchmark.include_path]
    for folder in (folder for folder in folders if not folder.is_dir()):
        raise RecipeError(f"--include-path: {folder} is not a folder. Name one that holds tasks' YAML files.")
    folders = list(dict.fromkeys([*folders, *filter(_holds_tasks, map(with_home, benchmark.tasks))]))
    try:  # It takes ten seconds or more to index the harness's own tasks, so that is done only if one is named.
        found = _find(benchmark.tasks, manager := TaskManager(include_path=folders, include_defaults=False), False)
    except _Unknown:
        found = _find(benchmark.tasks, manager := TaskManager(include_path=folders), True)
    # Before any is loaded, because HumanEval's module runs code as it is imported.
    for name, configs in found.items():
        if not benchmark.confirm_run_unsafe_code and any(own.get("unsafe_code") for own in configs):
            remedy = "Add --confirm-run-unsafe-code, on a machine where that can do no harm."
            raise RecipeError(f"--tasks: {name} runs code that the model writes, with no sandbox. {remedy}")
    loaded: dict[str, Any] = {"tasks": {}, "groups": {}}
    for name, configs in found.items():
        with _without_download_counts(), _explained(name, configs):
            own = manager.load([name])
        if twice := own["tasks"].keys() & loaded["tasks"].keys():
            raise RecipeError(
                f"--tasks: {some(sorted(twice))} is in {name} and in an earlier one. Name each task once."
            )
        for kind in loaded:
            loaded[kind] |= own[kind]
    for name, task in loaded["tasks"].items():
        _set_options(name, task, benchmark.num_fewshot, generation)
    return loaded


def _holds_tasks(folder: Path) -> bool:
    return folder.is_dir() and any(folder.glob("*.yaml"))


def _find(typed: Sequence[str], manager: Any, has_defaults: bool) -> dict[str, list[dict[str, Any]]]:
    """Return the names that were meant, each with the configs of all that is in it. None of their code is imported."""
    found: dict[str, list[dict[str, Any]]] = {}
    for text in typed:
        path = with_home(text)
        is_local = _holds_tasks(path) or path.suffix in (".yaml", ".yml")
        if is_local:
            files = sorted(path.glob("*.yaml")) if path.is_dir() else [path]
            if not (names := [name for file in files if (name := _register(file, manager))]):
                raise RecipeError(f"--tasks: {text} has no task of lm-evaluation-harness, whose name is under `task`.")
        else:
            names = (manager.match_tasks([text]) if has_defaults else []) or [text]
        own = {name: list(_configs_in(name, manager, has_defaults, text if is_local else "--tasks")) for name in names}
        members = [member for configs in own.values() for member in configs[1:]]  # They are loaded with their group.
        found |= {name: configs for name, configs in own.items() if configs[0] not in members}
    return found


def _register(file: Path, manager: Any) -> str | None:
    """Put a file's task or group into the index, in place of any other of its name, and return that."""
    config, entries = _read(file), dict[str, Any]()
    if not isinstance(name := config.get("group", config.get("task")), str):
        return None
    TaskIndex.process_cfg(config, file, entries)
    manager.task_index[name] = entries[name]
    return name


def _configs_in(
    item: Any, manager: Any, has_defaults: bool, place: object, parents: Sequence[str] = ()
) -> Iterator[dict[str, Any]]:
    """Yield the config of a task, a group or a tag, and then those of its members."""
    if isinstance(item, str):
        if item in parents:
            raise RecipeError(f"{place}: the group {item} is a member of itself. Remove it from its list.")
        if not (entry := manager.task_index.get(item)):
            otherwise = "`lm_eval ls tasks` lists the harness's own. For yours, name its file, or add --include-path."
            hint = suggest(item, manager.all_tasks, otherwise)
            raise _Unknown(f"{place}: {item} is not a task.{hint}")
        item, parents = entry.cfg or {"task": sorted(entry.tags)}, [*parents, item]
    elif not isinstance(item, dict):
        raise RecipeError(f"{place}: {item} is in a group's `task`, which takes a list of names or of tasks.")
    elif parents and not isinstance(item.get("task"), list) and "doc_to_text" not in item:
        # This member only changes some options of a task or a group that is defined elsewhere.
        name = str(item.get("task", item.get("group")))
        if name in manager.task_index or not has_defaults:
            yield from _configs_in(name, manager, has_defaults, place, parents)
    yield item
    for member in item["task"] if isinstance(item.get("task"), list) else ():
        yield from _configs_in(member, manager, has_defaults, place, parents or [""])


def _read(file: Path) -> dict[str, Any]:
    try:
        return load_yaml(file, resolve_func=False)
    except OSError as error:
        raise RecipeError(f"--tasks: {error.filename} cannot be read: {error.strerror}. Check the path.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise RecipeError(f"--tasks: {file} is not a task's YAML file: {' '.join(str(error).split())}") from error


@contextmanager
def _without_download_counts() -> Iterator[None]:
    """Keep `datasets` from reporting each load to its makers, as it does even for local files."""
    before, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, False
    try:
        yield
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = before


@contextmanager
def _explained(name: str, configs: Sequence[Mapping[str, Any]]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A task's own code may raise anything.
        if is_out_of_memory(error):
            raise
        sources = dict.fromkeys(str(own["dataset_path"]) for own in configs if own.get("dataset_path"))
        on_hub = [name for name in sources if name not in _FILE_READERS and not Path(name).exists()]
        is_unreachable = isinstance(error, OSError) or type(error).__module__.startswith(("http", "huggingface_hub"))
        if on_hub and is_unreachable:
            remedy = (
                f"Its data, {some(on_hub)}, comes from the Hugging Face hub. Check the network, and `hf auth login` if "
                "it is gated. Or copy the task's file, and give it `dataset_path: json` with local `data_files`."
            )
        elif isinstance(error, FileNotFoundError):
            remedy = "As in lm_eval, a task's data_files start at the working directory, and not at the task's file."
        else:
            remedy = MORE_DETAIL
        is_wrapped = isinstance(error, datasets.exceptions.DatasetGenerationError)
        cause = first_line(error.__cause__ if is_wrapped and error.__cause__ else error)
        raise RecipeError(f"--tasks: {name} cannot be loaded: {type(error).__name__}: {cause}. {remedy}") from error


def _set_options(name: str, task: Any, num_fewshot: int | None, generation: Mapping[str, Any]) -> None:
    own = task.get_config("num_fewshot")
    if own == 0 and num_fewshot:  # The harness takes that to mean that the task cannot have any.
        log.warning(f"{name} has num_fewshot: 0 in its file, so --num-fewshot does not apply to it.")
    task.set_config("num_fewshot", (own or 0) if num_fewshot is None or own == 0 else num_fewshot)
    if task.get_config("output_type") != "generate_until":
        return
    task.set_config("generation_kwargs", dict(generation), update=True)
    asked = normalize_gen_kwargs(task.get_config("generation_kwargs"))
    others = {key: value for key, value in asked.items() if key not in _FOLLOWED and (key, value) != ("num_beams", 1)}
    if refused := [key for key in others if key not in _NARROW_DRAWS]:
        remedy = "Export the model with --merge, and give that to lm_eval."
        raise RecipeError(
            f"--tasks: {name} has {some(refused)} in generation_kwargs, which cannot be followed. {remedy}"
        )
    if others and asked["do_sample"]:
        log.warning(f"{name} samples with {some(others)}, which is left as the model's generation config has it.")
