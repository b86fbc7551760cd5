"""Their parallelism, cut down to the ranks that there are. No layout changes the mathematics."""

import math

from recipe_components.nemo.section import Options, Section

_AXES = ("tp_size", "pp_size", "cp_size", "dp_replicate_size")
_SCHEDULES = {"1f1b": "1f1b", "interleaved1f1b": "interleaved"}
_MEMORY = "it changes memory and speed, which recipe-run arranges in its own way"
_SHORTEST_TIMEOUT = 10


def layout_slots(root: Section, slots: Options, rank_count: int | None) -> Options:
    """Translate the parallelism, with a pipeline's own `local_batch_size`. With no count of ranks, sizes stay."""
    section, parallelizer = root.section("distributed"), root.section("parallelizer")
    section.adapt("left-over ranks shard the weights with FSDP2", "_target_", "dp_size")
    is_replicated = section.value("strategy", str) == "ddp"
    if "strategy" in section.node.children:
        section.say(
            "strategy",
            "left-over ranks are replicas" if is_replicated else "left-over ranks shard the weights with FSDP2",
        )
    sizes = _sizes(section, slots, rank_count)
    options: Options = {axis: size for axis, size in sizes.items() if size > 1} | _timeout(root.section("dist_env"))
    options |= {"dp_shard_size": 1} if is_replicated and "dp_replicate_size" not in options else {}
    options |= section.carry("reshard_after_forward", defer_gradient_sync="defer_fsdp_grad_sync")
    if sizes["tp_size"] > 1:
        options |= section.carry("sequence_parallel")
    section.adapt("there is no tensor parallelism", "sequence_parallel")
    section.adapt(_MEMORY, "moe", "mp_policy", "offload_policy")
    parallelizer.adapt(_MEMORY, "_target_")
    result: Options = {"distributed": options}
    if any([own.value("activation_checkpointing", bool) for own in (section, parallelizer)]):  # noqa: C419 (both are read)
        result["activation_checkpointing"] = True
    pipeline = section.section("pipeline")
    if sizes["pp_size"] > 1:
        result |= pipeline.carry(local_batch_size="pp_microbatch_size")
        if pipeline.peek("pp_schedule") in _SCHEDULES:
            options["pp_schedule"] = _SCHEDULES[pipeline.take("pp_schedule").value]
    pipeline.adapt_rest(_MEMORY if sizes["pp_size"] > 1 else "there is no pipeline")
    return result


def _sizes(section: Section, slots: Options, rank_count: int | None) -> dict[str, int]:
    sizes, left = {}, rank_count
    for axis in (*_AXES, "ep_size"):
        sizes[axis] = asked = max(section.value(axis, int, 1), 1)
        if asked > 1 and (rival := _rival_of(axis, slots)):
            sizes[axis] = 1
            section.say(axis, f"recipe-run cannot have it beside {rival}, so those ranks share out the data")
        elif rank_count and left:
            # Experts are shared out among the ranks that are neither tensor- nor pipeline-parallel.
            free = rank_count // (sizes["tp_size"] * sizes["pp_size"]) if axis == "ep_size" else left
            sizes[axis] = math.gcd(asked, free)
            left //= sizes[axis] if axis != "ep_size" else 1
            if sizes[axis] < asked:
                section.say(axis, f"it is {sizes[axis]} in place of {asked}, to fit a job of {rank_count}")
    return sizes


def _rival_of(axis: str, slots: Options) -> str | None:
    rivals = {"tp_size": ("fp8", "qat", "compile"), "ep_size": ("peft",)}.get(axis, ())
    return next((slot for slot in (*rivals, *["quantization"] * (axis != "dp_replicate_size")) if slot in slots), None)


def _timeout(section: Section) -> Options:
    section.adapt("NCCL is used on GPUs, and gloo on CPUs", "backend")
    if (minutes := section.value("timeout_minutes", float, _SHORTEST_TIMEOUT)) < _SHORTEST_TIMEOUT:
        section.say("timeout_minutes", f"it is {_SHORTEST_TIMEOUT}, since a step may be slower here")
    return {"timeout_minutes": minutes} if minutes > _SHORTEST_TIMEOUT else {}
