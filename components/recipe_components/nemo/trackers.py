"""Their `wandb` and `mlflow` sections."""

from recipe_components.nemo.section import Options, Section

_CARRIED = {
    "wandb": ("project", "entity", "name", "group", "tags", "mode"),
    "mlflow": ("tracking_uri", "experiment_name", "run_name", "tags"),
}


def tracker_slots(root: Section, interval: Options) -> Options:
    """Translate the trackers, keeping any `loggers` of ours that have been added, whose options win."""
    loggers: Options = {}
    for name, options in _CARRIED.items():
        if not (section := root.section(name)):
            continue
        switches = [section.value(switch, bool, True) for switch in ("enable", "enabled")]
        if not all(switches) or section.peek("mode") == "disabled":
            section.unread = {}
            root.say(name, "it is off")
            continue
        loggers[name] = section.carry(*options) | interval
        section.adapt("its files go into the run's folder", "dir", "save_dir")
        section.adapt_rest("the tracker here has no such option")
    if not loggers or ((added := root.node.children.get("loggers")) and not isinstance(added.value, dict)):
        return {}
    for name, node in root.take("loggers").children.items() if added else ():
        loggers[name] = loggers.get(name, {}) | node.value if isinstance(node.value, dict) else node
    return {"loggers": loggers}
