"""Their steps, optimizer, schedule and checkpoints, with their defaults."""

from pathlib import Path

from recipe_components.nemo.section import KERNELS, Options, Section
from recipe_engine.config.tree import Node

_LOSSES = ("MaskedCrossEntropy", "FusedLinearCrossEntropy", "ChunkedCrossEntropy", "TEParallelCrossEntropy")
_ADAM_OPTIONS = ("lr", "betas", "eps", "weight_decay")
_SMALLER_STATE = ("master_weight_bits", "master_weights", "store_param_remainders", "exp_avg_dtype", "exp_avg_sq_dtype")


def training_slots(root: Section, name: str) -> Options:
    _read_loss(root.section("loss_fn"))
    optimizer, clipping = _optimizer(root.section("optimizer")), root.section("clip_grad_norm")
    slots = {"seed": 42} | root.carry("seed") | {"step_scheduler": _steps(root.section("step_scheduler"))}
    slots |= {"optimizer": optimizer, "param_groups": {"decay_norms_and_biases": True}}
    slots |= {"clip_grad_norm": {"max_norm": 1.0} | clipping.carry("max_norm")}
    if schedule := root.section("lr_scheduler"):
        slots["lr_scheduler"] = _schedule(schedule, optimizer)
    root.adapt("as in NeMo, the top-level seed is the one that counts", "rng")
    return slots | _checkpoint(root.section("checkpoint"), name)


def _read_loss(section: Section) -> None:
    if (target := section.target()) and target.rpartition(".")[2] not in _LOSSES:
        section.refuse_target(target, "loss")
    elif target:
        section.say("_target_", KERNELS)
    section.adapt(KERNELS, "chunk_len", "compile", "fp32_upcast")


def _steps(section: Section) -> Options:
    options = {"global_batch_size": 32, "num_epochs": 10, "ckpt_every_steps": 100}
    options |= section.carry(*options, "local_batch_size", "max_steps", "val_every_steps", "log_remote_every_steps")
    if section.value("save_checkpoint_every_epoch", bool):
        options["ckpt_every_epochs"] = 1
    section.adapt("it changes no result", "gc_every_steps")
    section.adapt("each step's own metrics are logged", "loss_average_window_steps")
    return options


def _optimizer(section: Section) -> Options:
    target = section.target()
    if target.rpartition(".")[2] in ("FlashAdamW", "FusedAdam"):
        is_decoupled = section.value("adam_w_mode", bool, True)
        if not section.value("bias_correction", bool, True):
            section.refuse("bias_correction", "is false, and torch's Adam always corrects. Remove it.")
        reason = "torch's own has the same rule, with its state in fp32"
        section.say("_target_", reason)
        section.adapt(reason, *_SMALLER_STATE)
        usual = {"weight_decay": 0} if target.endswith("FusedAdam") else {}
        return {
            "_target_": "torch.optim.AdamW" if is_decoupled else "torch.optim.Adam",
            **usual,
            **section.carry(*_ADAM_OPTIONS),
        }
    if target.startswith("nemo_automodel") or not target:
        section.refuse_target(target, "optimizer")
        return {}
    return {"_target_": section.node.children["_target_"], **section.carry(*section.unread)}


def _schedule(section: Section, optimizer: Options) -> Options:
    rate = node.plain if isinstance(node := optimizer.get("lr"), Node) else 1e-3
    rate = rate if isinstance(rate, int | float) else 0  # The optimizer's own check names a wrong one.
    optimizer |= section.carry(lr="max_lr")
    style = section.value("lr_decay_style", str, "cosine").lower()
    options: Options = {"lr_decay_style": style, "init_lr": float(f"{rate / 10:.12g}")} | section.carry("init_lr")
    options |= section.carry("lr_warmup_steps") or {"lr_warmup_ratio": 0.1, "max_warmup_steps": 1000}
    if style != "constant":
        options |= {"min_lr": float(f"{rate / 100:.12g}")} | section.carry("min_lr", "lr_decay_steps")
    if style == "wsd":
        options |= section.carry("wsd_decay_steps", "lr_wsd_decay_style")
    section.adapt(
        f"it has no effect on a {style} rate", "min_lr", "lr_decay_steps", "wsd_decay_steps", "lr_wsd_decay_style"
    )
    if (shape := section.value("wd_incr_style", str, "constant")) != "constant":
        options |= {"wd_incr_style": shape} | section.carry("start_wd", "end_wd", "wd_incr_steps")
        if "weight_decay" in optimizer:
            options.setdefault("end_wd", optimizer["weight_decay"])
    else:
        optimizer |= section.carry(weight_decay="end_wd")
        section.adapt("the weight decay is constant", "start_wd", "wd_incr_steps")
    return options


def _checkpoint(section: Section, name: str) -> Options:
    is_on, slots = section.value("enabled", bool, True), Options()
    section.adapt(
        "checkpoints are in recipe-run's format, and model/ is a stock folder", "model_save_format", "save_consolidated"
    )
    section.adapt(
        "quantized weights stay packed under an adapter, and are unpacked without one",
        "dequantize_base_checkpoint",
    )
    section.lack("a checkpoint of NeMo's to be read", "restore_from")
    if not is_on:
        section.adapt("checkpoints are off, and model/ is written all the same", "checkpoint_dir")
        return {"checkpoint": None}
    if folder := section.value("checkpoint_dir", str):
        # Many recipes name the same folder, and here a folder is one run.
        slots["output_dir"] = str(Path(folder, name))
        section.say(
            "checkpoint_dir", f"unless output_dir is given, the run is in {slots['output_dir']}, and resumes there"
        )
    return slots
