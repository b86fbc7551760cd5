"""The top-level keys of a recipe: what each is for, its default target, and that target's injected arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat

from recipe_engine.bindings import COMPONENTS

ALWAYS_INJECTED = ("recipe", "seed", "mesh", "output_dir")

Presence = Literal["required", "optional", "default", "always"]


@dataclass(frozen=True)
class Slot:
    """A place for one component.

    Attributes:
        injected: Runtime values that the target gets if its signature names them, besides `ALWAYS_INJECTED`.
        methods: What the component must have.
        presence: "optional" is off unless named, "default" is on unless null, and "always" cannot be turned off.
        when_off: The node that stands in while the slot is off, so that the loop need not ask.
        ranges: Limits on common options, for third-party targets whose signatures state none.
        free_on_resume: A run may go on after it has changed.
        fixed_on_resume: The options that are exceptions to that.
        free_options: The options, at any depth, that may change on resume though the slot as a whole may not.
        only_in_training: It is not even read when a stored run is opened, since it may need secrets or libraries.
    """

    purpose: str
    target: str | None
    injected: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    presence: Presence = "optional"
    when_off: Mapping[str, Any] | None = None
    ranges: Mapping[str, Any] = field(default_factory=dict)
    free_on_resume: bool = False
    fixed_on_resume: tuple[str, ...] = ()
    free_options: tuple[str, ...] = ()
    only_in_training: bool = False

    @property
    def is_transform(self) -> bool:
        return "apply" in self.methods


@dataclass(frozen=True)
class Group:
    """A mapping of named components of one kind. Known names have a default target.

    Attributes:
        inner_slots: The slots that each member may have for itself, beside its options.
    """

    other: Slot
    known: Mapping[str, Slot] = field(default_factory=dict)
    inner_slots: tuple[str, ...] = ()


def _ours(name: str) -> str:
    return f"{COMPONENTS}.{name}"


_TRANSFORM = Slot("changes the model", None, ("weights", "tokenizer", "processor"), ("stage", "apply", "after_load"))
_CALLBACK = Slot(
    "acts between steps",
    None,
    ("model", "models", "tokenizer", "processor", "optimizer", "total_steps", "training_data"),
    ("on_start", "after_step", "on_close"),
    free_on_resume=True,
    only_in_training=True,
)
_LOGGER = Slot("records metrics", None, ("total_steps",), ("log",), free_on_resume=True, only_in_training=True)
_DATASET = Slot(
    "the training examples",
    _ours("data.ChatDataset"),
    ("tokenizer", "processor", "model_context"),
    ("__len__", "__getitem__"),
    "required",
)


def _callback(purpose: str, target: str, presence: Presence = "optional") -> Slot:
    return replace(_CALLBACK, purpose=purpose, target=_ours(target), presence=presence)


SLOTS: dict[str, Slot] = {
    "recipe": Slot("the loop", "recipe_engine.BaseRecipe", (), ("setup", "train"), "always"),
    "model": Slot(
        "what is trained",
        _ours("models.CausalLM"),
        ("tokenizer", "processor", "training_data", "reads_weights"),
        presence="required",
    ),
    "processor": Slot("prepares images, for a model that sees them", _ours("models.Processor"), presence="always"),
    "tokenizer": Slot("the model's own unless named", _ours("models.Tokenizer"), ("processor",), presence="always"),
    "peft": replace(_TRANSFORM, purpose="trains an adapter, not the whole model", target=_ours("adapters.LoRA")),
    "quantization": replace(
        _TRANSFORM, purpose="holds frozen weights in 4 or 8 bits", target=_ours("quantization.BitsAndBytes")
    ),
    "qat": replace(_TRANSFORM, purpose="trains for quantized use", target=_ours("quantization.QAT")),
    "fp8": replace(_TRANSFORM, purpose="multiplies in float8", target=_ours("quantization.FP8")),
    "activation_checkpointing": replace(
        _TRANSFORM,
        purpose="recomputes blocks to save memory",
        target=_ours("models.ActivationCheckpointing"),
        free_on_resume=True,
    ),
    "kernels": replace(
        _TRANSFORM,
        purpose="faster layers, and settings of the machine",
        target=_ours("kernels.Kernels"),
        presence="default",
        free_on_resume=True,
    ),
    "compile": replace(_TRANSFORM, purpose="compiles each block", target=_ours("kernels.Compile"), free_on_resume=True),
    "swap": replace(
        _TRANSFORM,
        purpose="keeps only a few blocks in memory",
        target=_ours("swap.LayerSwap"),
        free_on_resume=True,
        fixed_on_resume=("storage_dtype",),
    ),
    "distributed": replace(
        _TRANSFORM,
        purpose="spreads the run over several ranks",
        target=_ours("parallel.Distributed"),
        presence="always",
        free_on_resume=True,
        only_in_training=True,
    ),
    "dataset": _DATASET,
    "validation_dataset": replace(
        _DATASET,
        purpose="held-out examples; more as validation_dataset_<name>",
        injected=(*_DATASET.injected, "training_data"),
        presence="optional",
        free_on_resume=True,
    ),
    "dataloader": Slot(
        "orders examples and makes micro-batches",
        _ours("data.PackedLoader"),
        ("dataset", "tokenizer", "training", "model_context"),
        ("__len__", "read"),
        "always",
    ),
    "rollouts": Slot(
        "samples and scores replies to a step's prompts",
        _ours("rollouts.GroupSampler"),
        ("tokenizer", "processor", "training_data", "validation_data", "model_context"),
        ("roll_out",),
        only_in_training=True,
    ),
    "objective": Slot(
        "what is minimised",
        _ours("objectives.NextToken"),
        ("model", "models", "load_model", "tokenizer", "processor"),
        ("count", "prepare", "loss"),
        "always",
    ),
    "param_groups": Slot(
        "optimizer settings by pattern", _ours("optim.ParamGroups"), ("model",), (), "always", free_options=("lr",)
    ),
    "optimizer": Slot(
        "updates the weights",
        "torch.optim.AdamW",
        ("params", "model", "total_steps"),
        ("step", "zero_grad"),
        "required",
        ranges=dict.fromkeys(("lr", "weight_decay", "momentum"), NonNegativeFloat),
        free_options=("lr",),
    ),
    "lr_scheduler": Slot(
        "the learning rate over time",
        _ours("schedule.LRSchedule"),
        ("optimizer", "total_steps"),
        ("step",),
        when_off={"_target_": _ours("schedule.ConstantLR")},
        free_on_resume=True,
    ),
    "clip_grad_norm": replace(
        _CALLBACK,
        purpose="limits the gradient's norm",
        target=_ours("callbacks.ClipGradNorm"),
        when_off={"_target_": _ours("callbacks.GradNorm")},
        free_on_resume=False,
    ),
    "non_finite": _callback("skips steps that are not finite", "callbacks.SkipNonFinite", "always"),
    "executor": Slot(
        "passes micro-batches through the model",
        _ours("execution.executor_for_layout"),
        ("model", "objective", "around_microbatch"),
        ("forward_backward", "evaluate"),
        "always",
        free_on_resume=True,
    ),
    "step_scheduler": Slot(
        "batch sizes, length and intervals",
        _ours("schedule.StepScheduler"),
        ("dataloader",),
        ("steps", "due"),
        "always",
    ),
    "checkpoint": Slot(
        "saves and resumes", _ours("checkpoint.Checkpointer"), (), ("save", "restore"), "default", free_on_resume=True
    ),
}

GROUPS: dict[str, Group] = {
    "models": Group(
        replace(SLOTS["model"], purpose="is a further, frozen model", presence="optional"),
        inner_slots=("peft", "quantization", "swap"),
    ),
    "transforms": Group(
        _TRANSFORM, {"freeze": replace(_TRANSFORM, purpose="freezes by pattern", target=_ours("models.Freeze"))}
    ),
    "evaluators": Group(
        Slot(
            "scores the model's replies when validation is due",
            _ours("evaluation.Evaluator"),
            ("tokenizer", "processor", "training_data", "validation_data"),
            ("evaluate",),
            free_on_resume=True,
            only_in_training=True,
        )
    ),
    "callbacks": Group(
        _CALLBACK,
        {
            "export": _callback("writes model/", "checkpoint.ModelExport", "default"),
            "expert_load": _callback("logs and evens out the experts' load", "callbacks.ExpertLoad", "default"),
            "optimizer_figures": _callback("logs the optimizer's own metrics", "optim.OptimizerFigures", "default"),
            "schedule_free": _callback("switches a schedule-free optimizer", "optim.ScheduleFree", "default"),
            "leaks": _callback("counts validation prompts that are trained on", "evaluation.PromptLeaks", "default"),
            "stop_file": _callback("saves and stops when STOP appears", "callbacks.StopFile", "default"),
            "save_file": _callback("saves when SAVE appears", "callbacks.SaveFile", "default"),
            "signals": _callback("saves and stops on a signal", "callbacks.StopOnSignal", "default"),
            "time_limit": _callback("saves and stops in time", "callbacks.TimeLimit"),
            "memory_limit": _callback("saves and stops when memory runs low", "callbacks.MemoryLimit"),
            "sample_text": _callback("logs replies to fixed prompts", "generation.SampleText"),
            "sample_images": _callback("draws with a diffusion model", "diffusion.SampleImages"),
            "activation_stats": _callback("writes statistics of modules' outputs", "diagnostics.ActivationStats"),
            "parameter_stats": _callback("writes statistics of each parameter", "diagnostics.ParameterStats"),
            "step_times": _callback("writes where a step's time goes", "diagnostics.StepTimes"),
            "flops": _callback("writes TFLOP/s and MFU", "diagnostics.Flops"),
            "energy": _callback("writes the GPU's energy", "diagnostics.Energy"),
            "memory_use": _callback("writes the host's and the device's memory", "diagnostics.MemoryUse"),
            "trace": _callback("writes a trace of torch's profiler", "diagnostics.Trace"),
            "nvtx": _callback("marks steps for NVIDIA's profilers", "diagnostics.NVTX"),
            "save_batches": _callback("writes the batches of some steps", "diagnostics.SaveBatches"),
            "early_stopping": _callback("stops when validation stalls", "callbacks.EarlyStopping"),
        },
    ),
    "loggers": Group(
        _LOGGER,
        {
            "jsonl": replace(_LOGGER, purpose="writes the logs", target=_ours("loggers.JSONL"), presence="default"),
            "console": replace(_LOGGER, purpose="shows progress", target=_ours("loggers.Console"), presence="default"),
            "mlflow": replace(_LOGGER, purpose="tracks the run in MLflow", target=_ours("loggers.MLflow")),
            "wandb": replace(_LOGGER, purpose="tracks the run in Weights & Biases", target=_ours("loggers.WandB")),
            "tensorboard": replace(_LOGGER, purpose="writes TensorBoard's files", target=_ours("loggers.TensorBoard")),
        },
    ),
}

# name: (type, default)
SCALARS: dict[str, tuple[Any, Any]] = {
    "seed": (Annotated[int, Field(ge=0, lt=2**63)], 42),
    "output_dir": (Path | None, None),
    "device": (str, "auto"),
    "precision": (Literal["auto", "fp32", "bf16", "fp16"], "auto"),
    "import_paths": (list[Path], []),
    "accept_corrected_data": (bool, False),
    "accept_changed_base": (bool, False),
}


def known_slots() -> dict[str, Slot]:
    grouped = {f"{key}.{name}": slot for key, group in GROUPS.items() for name, slot in group.known.items()}
    return SLOTS | grouped


def slot_at(path: str) -> Slot | None:
    group, _, name = path.partition(".")
    if group in GROUPS and name:
        if (inner := name.partition(".")[2]) in GROUPS[group].inner_slots:
            return SLOTS[inner]
        return GROUPS[group].known.get(name, GROUPS[group].other)
    return SLOTS.get("validation_dataset" if path.startswith("validation_dataset_") else path)
