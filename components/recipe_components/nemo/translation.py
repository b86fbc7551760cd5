"""A whole recipe of theirs."""

import logging
import re
from pathlib import Path

from recipe_components.nemo.data import data_slots
from recipe_components.nemo.layout import layout_slots
from recipe_components.nemo.model import model_slots
from recipe_components.nemo.section import Options, Report, Section, as_node
from recipe_components.nemo.trackers import tracker_slots
from recipe_components.nemo.training import training_slots
from recipe_engine.config.interpolation import interpolate
from recipe_engine.config.slots import GROUPS, SCALARS, SLOTS
from recipe_engine.config.tree import Findings, Node

log = logging.getLogger(__name__)

_RECIPE = "TrainFinetuneRecipeForNextTokenPrediction"


def is_nemo(root: Node) -> bool:
    targets = (node.value for key, node in root.walk() if key[-1:] == ("_target_",))
    named = root.children.get("recipe", root).value
    return (isinstance(named, str) and named.endswith(_RECIPE)) or any(
        str(own).startswith("nemo_automodel.") for own in targets
    )


def translated(typed: Node, path: Path, findings: Findings, rank_count: int | None) -> Node:
    """Translate a recipe and resolve its `${...}`. Slots that NeMo lacks, such as `swap`, stay as they are."""
    _spell_out_variables(typed)
    resolved, report = interpolate(typed, findings), Report(findings)
    root = Section(resolved, "", report)
    if not (name := root.value("recipe", str, _RECIPE)).endswith(_RECIPE):
        root.refuse("recipe", f"is {name}, and recipe-run translates only {_RECIPE}.")
    slots = model_slots(root) | data_slots(root) | training_slots(root, path.stem)
    interval = {"every": every} if (every := slots["step_scheduler"].pop("log_remote_every_steps", None)) else {}
    slots |= tracker_slots(root, interval)
    slots |= layout_slots(root, slots, rank_count)
    slots["step_scheduler"] |= {key: slots.pop(key) for key in ("val_batch_size", "local_batch_size") if key in slots}
    root.adapt("it is not about training", "ci", "skypilot", "slurm", "benchmark", "nvtx")
    root.adapt("its _ turns it off", *[name for name in root.unread if name.startswith("_")])
    root.adapt("nothing is sent there. The metrics are in the run's training.jsonl", "comet")
    root.lack("noise on the embeddings", "neftune")
    root.lack("rows of the embedding to be redrawn", "embedding_row_repair")
    root.lack("LongAlign's weighting of the loss", "longalign")
    _add_ours(root, slots)
    root.close()
    log.info("\n  ".join([f"{path} is a recipe of NeMo AutoModel's, with these adaptations:", *report.lines()]))
    result = as_node(slots, str(path))
    for _, node in result.walk():  # Or an option of the file would look like one that an earlier target has left.
        node.layer = 0
    return result


def _add_ours(root: Section, slots: Options) -> None:
    """Such a slot joins what the translation has put there. Null turns one off, where it would be on by default."""
    for name in [name for name in root.unread if name in SLOTS.keys() | GROUPS.keys() | SCALARS.keys()]:
        node = root.take(name)
        is_joined = isinstance(slots.get(name), dict) and isinstance(node.value, dict)
        slots[name] = slots[name] | node.children if is_joined else node
    for name in ("kernels", "non_finite", "loggers", "callbacks", "checkpoint", "clip_grad_norm"):
        if name in root.node.children and root.node.children[name].is_null:
            slots[name] = None
            root.say(name, "it is null, so it is off")


def _spell_out_variables(root: Node) -> None:
    """Rewrite `${NAME}` and `${NAME,default}`, which in NeMo read the environment."""

    def spelt_out(found: re.Match[str]) -> str:
        return found[0] if found[1] in root.children else f"${{oc.env:{found[1]}{found[2] or ''}}}"

    for _, node in root.walk():
        if isinstance(node.value, str):
            node.value = re.sub(r"(?<!\\)\$\{([A-Za-z_]\w*)(,[^{}]*)?\}", spelt_out, node.value)
