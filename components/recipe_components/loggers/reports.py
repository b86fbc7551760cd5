"""What the console says before the first step and after the last."""

import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from recipe_components.adapters.coverage import coverage_of
from recipe_components.building import BuiltModel
from recipe_components.models.blocks import weight_counts
from recipe_components.models.parts import lies_in, parts_of
from recipe_components.parallel.stages import parameter_counts
from recipe_components.report.scores import cut_off, number, verdict, with_interval
from recipe_components.schedule import StepScheduler
from recipe_components.traits import DENOISER, SCORER
from recipe_engine import ENDLESS, BaseRecipe, run_folder
from recipe_engine.config.changes import WEIGHT_SLOTS
from recipe_engine.declarations import LoaderInfo
from recipe_engine.mesh import DATA
from recipe_engine.notebook import in_notebook

_A_COPY = ". A copy is trained, and the one that was given is left as it is"
_HISTORY = {
    "rollbacks": "The run went back to step",
    "optimizer_resets": "The optimizer was reset after step",
    "skipped_data": "Steps whose data was skipped",
}


def opening_report(run: BaseRecipe) -> str:
    built = BuiltModel.of(run.model)
    total, trainable = built.stages.counts if built.stages else parameter_counts(run.model)
    name = built.source.name
    is_copy = run.recipe.specs["model"].instance is not None
    chosen = [
        f"{value} (auto)" if asked == "auto" else str(value)
        for value, asked in ((run.mesh.device, run.recipe.device), (run.mesh.precision, run.recipe.precision))
    ]
    rows = {
        "model": type(run.model).__name__ + (f" from {name}" if name else "") + (_A_COPY if is_copy else ""),
        "parameters": f"{total:,}, of which {trainable:,} ({trainable / total:.2%}) are trained",
        **{f"  {part.split('_')[0]}": _part_size(run.model, paths) for part, paths in parts_of(run.model).items()},
        **(coverage_of(run.model) if built.adapter_configs else {}),
        "device": f"{chosen[0]}, precision {chosen[1]}",
        "steps": _batch_arithmetic(run.step_scheduler, run.dataloader, run.mesh.size(*DATA)),
        "output": _shortened(run.output_dir),
    }
    if layout := [f"{axis} {size}" for axis, size in run.mesh.axis_sizes.items() if size > 1]:
        rows["ranks"] = f"{run.mesh.ranks.count}: {', '.join(layout)}"
    return "\n".join(f"{label:<12}{text}" for label, text in rows.items())


def closing_report(run: BaseRecipe, validation: Mapping[str, Sequence[float]]) -> str:
    total = run.step_scheduler.total_steps
    if run.step < total:
        lines = [f"Stopped at step {run.step} of {total}: {run.step_scheduler.stop_reason}."]
    else:
        lines = [f"Finished {total} steps."]
    lines += [f"{split} loss: {seen[0]:.4f} -> {seen[-1]:.4f}" for split, seen in validation.items() if len(seen) > 1]
    if skipped := run.summary.get("skipped_steps"):
        lines.append(f"Steps that were skipped because they were not finite: {skipped}")
    lines += [
        f"{label}: {', '.join(map(str, run.summary[key]))}" for key, label in _HISTORY.items() if key in run.summary
    ]
    if best := run.summary.get("best_checkpoint"):
        lines.append(f"The best checkpoint is {_shortened(run.output_dir / best)}")
    result = run.output_dir / "model"
    if result.is_dir():
        lines.append(f"The result is in {_shortened(result)}")
        takes_text = run.tokenizer is not None and not run.recipe.provides(SCORER)
        if takes_text or (run.recipe.provides(DENOISER) and not run.processor.why_no_samples):
            lines.append(f"Try it: {_trial(run)}")
    if run.checkpointer and run.step < total:
        lines.append(f"Go on: {resume_command(run)}")
    elif run.checkpointer and not run.recipe.objects:
        options = run.recipe.specs["step_scheduler"].options
        lifted = "".join(f" --step_scheduler.{key} null" for key in ("num_epochs", "max_tokens") if options.get(key))
        lines.append(f"Train for longer: {resume_command(run)} --step_scheduler.max_steps {2 * total}{lifted}")
    return "\n".join([*lines, *_evaluations(run)])


def evaluation_line(name: str, values: Mapping[str, Any]) -> str:
    numbers = {
        key: own for key, own in values.items() if key not in ("epoch", "cut_off") and isinstance(own, int | float)
    }
    cut = f"; {cut_off(values['cut_off'])}" if values.get("cut_off") else ""
    return f"{name} {', '.join(f'{key} {number(key, own)}' for key, own in numbers.items())}{cut}"


def _evaluations(run: BaseRecipe) -> Iterator[str]:
    for name, outcome in run.summary.get("evaluations", {}).items():
        if before := outcome.get("base"):
            steps = f"step {outcome['base_step']} -> step {outcome['step']}"
            yield f"{name}, on {outcome['examples']:,} examples, {steps}, with the 95% interval of the change:"
            for key, value in outcome["metrics"].items():
                change = f"{with_interval(outcome['difference'], key, '+')}, {verdict(outcome['difference'], key)}"
                yield f"  {key}: {number(key, before['metrics'][key])} -> {number(key, value)}  {change}"


def resume_command(run: BaseRecipe) -> str:
    if run.recipe.objects:  # No other process has them.
        settings = shlex.join(["--output_dir", _shortened(run.output_dir), *run.resume_overrides])
        return f"run the same Python code again, with the overrides {settings}"
    return run_folder.resume_command(Path(_shortened(run.output_dir)), run.resume_overrides)


def _part_size(model: nn.Module, paths: Sequence[str]) -> str:
    own = {name: item for name, item in model.named_parameters() if lies_in(name, paths)}
    counts = weight_counts(model)
    size = sum(counts[item] for name, item in own.items() if not re.search(r"\.(lora_|original_module\.)", name))
    adapted, trained = (
        sum(item.numel() for name, item in own.items() if item.requires_grad and (".lora_" in name) == is_adapter)
        for is_adapter in (True, False)
    )
    ways = [f"LoRA of {adapted:,}"] * bool(adapted) + [f"{trained:,} trained"] * bool(trained)
    return f"{size:,}: {' and '.join(ways) or 'frozen'}"


def _trial(run: BaseRecipe) -> str:
    needed = ("tokenizer", "processor", *WEIGHT_SLOTS)
    if in_notebook() or any(path.partition(".")[0] in needed for path in run.recipe.objects):
        return 'result.generate("YOUR PROMPT")'
    needs_image = run.processor.needs_source if run.recipe.provides(DENOISER) else run.processor is not None
    image = " --image YOUR_IMAGE" if needs_image else ""
    tools = " --tools YOUR_TOOLS.json" if run.summary.get("prompt_style", {}).get("has_tools") else ""
    return f"recipe-run generate {shlex.quote(_shortened(run.output_dir))} --prompt 'YOUR PROMPT'{image}{tools}"


def _batch_arithmetic(scheduler: Any, loader: Any, shares: int) -> str:
    if not isinstance(scheduler, StepScheduler):
        return f"{scheduler.total_steps:,}"
    unit = LoaderInfo(loader).unit
    whole, rest = divmod(math.ceil(scheduler.global_batch_size / shares), scheduler.local_batch_size)
    cut = f"{whole} x {scheduler.local_batch_size}" + (f" + {rest}" if rest else "") + " a rank" * (shares > 1)
    cut = str(scheduler.auto or cut)
    steps = f"{scheduler.total_steps:,}, each of {scheduler.global_batch_size} {unit} in micro-batches of {cut}"
    if (repeats := scheduler.sizes.repeats) > 1:
        steps += f", {repeats} in a row on the same {unit}"
    if ramp := scheduler.sizes.ramp:
        steps += f" (after {(len(scheduler.sizes.ends) - 1) * repeats:,} that ramp up from {ramp.start})"
    if len(loader) == ENDLESS:
        return f"{steps}, from a stream"
    return f"{steps}; {scheduler.sizes.seen_by(scheduler.total_steps) / len(loader):.2f} epochs of {len(loader):,}"


def _shortened(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
