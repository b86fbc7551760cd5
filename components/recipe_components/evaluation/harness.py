"""Standard benchmarks through lm-evaluation-harness, on our own model. `eval --tasks` is thin over this."""

import logging
import random
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recipe_components.evaluation.api import Evaluation, Model
from recipe_components.evaluation.harness_scores import outcome_of, sample_rows
from recipe_components.evaluation.row_files import check_replaceable, check_target, write_scores
from recipe_components.evaluation.subject import Subject, opened
from recipe_components.lm import GenerationSettings
from recipe_components.models.modes import evaluation_mode
from recipe_components.prompting_options import Options, flag_of
from recipe_engine import RecipeError, TrainingError
from recipe_engine.errors import MORE_DETAIL, first_line, is_out_of_memory, some
from recipe_engine.extras import first_missing, missing_extra
from recipe_engine.files import with_home
from recipe_engine.rng import Generators

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Benchmark:
    """The tasks, and what is set for them besides `Options`. The names are those of `lm_eval`'s own flags.

    Attributes:
        tasks: Names of tasks, groups or tags, patterns of those, YAML files, and folders of such files.
        num_fewshot: How many solved examples come before each. By default, as each task says.
        include_path: Folders in which names are looked for first.
        max_length: The most tokens that the model is shown. By default, as many as its config allows.
        confirm_run_unsafe_code: Allow tasks that run the code which the model writes.
    """

    tasks: Sequence[str]
    num_fewshot: int | None = None
    include_path: Sequence[str | Path] = ()
    max_length: int | None = None
    confirm_run_unsafe_code: bool = False

    def __post_init__(self) -> None:
        if not self.tasks:
            raise RecipeError("--tasks names no task. Give a name such as arc_easy, or a task's YAML file.")
        for name, least in (("num_fewshot", 0), ("max_length", 2)):
            if (value := vars(self)[name]) is not None and value < least:
                raise RecipeError(f"{flag_of(name)} must be {least} or more, not {value}.")


def evaluate_tasks(
    model: Model, benchmark: Benchmark, base: bool = False, to: str | Path | None = None, **options: Any
) -> Evaluation:
    """Score a model on tasks of lm-evaluation-harness.

    Args:
        base: Also score the model that it was trained from, on the same prompts, and give the difference.
        to: A file for each example with its prompt, the model's responses and its scores.
        options: Those of `Options`. `max_new_tokens` and `temperature` replace the tasks' own, if they are given.
    """
    own, target = Options(**options), with_home(to) if to else None
    for name in (name for name in ("stop", "tools", "columns", "encoding", "field") if vars(own)[name]):
        raise RecipeError(f"{flag_of(name)} cannot be used with --tasks, whose files say how to prompt. Leave it out.")
    if missing := first_missing(["lm_eval"]):
        raise RecipeError(f"--tasks {missing_extra(missing, 'harness')}")
    if target:
        check_target(target, ())
        check_replaceable(target)
    generation: dict[str, Any] = {"max_gen_toks": own.max_new_tokens} if "max_new_tokens" in options else {}
    generation |= {"temperature": own.temperature, "do_sample": own.temperature > 0} if "temperature" in options else {}
    with opened(model, own) as subject:
        if subject.is_classifier:
            raise RecipeError(f"--tasks is for a model that writes, and {subject.name} is a classifier. Use --data.")
        if base:
            subject.require_base()
        session = _Session(subject, benchmark, generation)
        log.info(f"The same in lm-evaluation-harness, on a merged export: {session.command_line()}")
        with subject.trained() as module:
            results = session.results(module, "Evaluating")
        del module  # So that a whole base model has its room.
        before = None
        if base:
            with subject.base() as module:
                before = session.results(module, "Evaluating the base")
    rows = sample_rows(results, before)
    if target:
        write_scores(target, rows)
    return Evaluation(outcome_of(session.loaded, results, before), rows, "")


class _Session:
    """Puts the same prompts to any number of models, with the draws that `lm_eval` would make for them.

    It calls the harness's `evaluate`. Its `simple_evaluate` would load the tasks anew, and also run git and pip.
    """

    def __init__(self, subject: Subject, benchmark: Benchmark, generation: dict[str, Any]) -> None:
        from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

        from recipe_components.evaluation.harness_tasks import load_tasks

        self.subject, self.benchmark, self.generation = subject, benchmark, generation
        models, own = subject.models, subject.options
        self.is_chat = not (own.plain or models.prompting.is_plain(models.tokenizer))
        if self.is_chat and models.prompting.style.system and own.system is None:
            log.info("The tasks do not get the system message of the run's data. To give them one, use --system.")
        self.seed = DEFAULT_OTHER_SEED if own.seed is None else own.seed
        self.generators = Generators(subject.mesh.device)
        self.generators.seed(self.seed)
        random.seed(DEFAULT_RANDOM_SEED if own.seed is None else own.seed)
        self.loaded = load_tasks(benchmark, generation)
        self.draws = self.generators.state_dict()

    def results(self, module: nn.Module, label: str) -> dict[str, Any]:
        from lm_eval.evaluator import evaluate

        from recipe_components.evaluation.harness_model import HarnessModel

        own = self.subject.options
        batch_size = own.batch_size or GenerationSettings.batch_size
        model = HarnessModel(module, self.subject.models, batch_size, self.benchmark.max_length, self.seed, label)
        self.generators.load_state_dict(self.draws)
        for task in self.loaded["tasks"].values():
            task.set_fewshot_seed(seed=self.seed)
        with torch.no_grad(), evaluation_mode(module), self._tasks_blamed():
            results = evaluate(
                lm=model,
                task_dict=self.loaded,
                limit=own.max_rows,
                bootstrap_iters=0,
                system_instruction=own.system or None,
                apply_chat_template=self.is_chat,
                fewshot_as_multiturn=self.is_chat,
                confirm_run_unsafe_code=self.benchmark.confirm_run_unsafe_code,
            )
        if model.shortened:
            limit = f"the model's {model.max_length:,} tokens"
            log.warning(
                f"{model.shortened:,} prompts lost their start, to fit {limit}. See --num-fewshot, --max-length."
            )
        return results | {"cut_off": model.cut_off}

    @contextmanager
    def _tasks_blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A task's templates and functions may raise anything.
            if isinstance(error, RecipeError | TrainingError) or is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise RecipeError(f"--tasks: {some(self.loaded['tasks'])} failed with {cause}. {MORE_DETAIL}") from error

    def command_line(self) -> str:
        own, benchmark = self.subject.options, self.benchmark
        arguments = {"pretrained": "DIR", "dtype": str(self.subject.mesh.dtype).removeprefix("torch.")}
        arguments |= {"max_length": str(benchmark.max_length)} if benchmark.max_length else {}
        flags = [
            ("--model_args", ",".join(f"{name}={value}" for name, value in arguments.items())),
            ("--tasks", ",".join(benchmark.tasks)),
            *(("--include_path", folder) for folder in benchmark.include_path),
            ("--num_fewshot", benchmark.num_fewshot),
            ("--limit", own.max_rows),
            ("--system_instruction", own.system or None),
            ("--gen_kwargs", ",".join(f"{name}={value}" for name, value in self.generation.items()) or None),
            ("--seed", own.seed),
        ]
        words = [word for flag, value in flags if value is not None for word in (flag, str(value))]
        words += ["--apply_chat_template"] if self.is_chat else []
        words += ["--confirm_run_unsafe_code"] if benchmark.confirm_run_unsafe_code else []
        return shlex.join(["lm_eval", "--model", "hf", *words])
