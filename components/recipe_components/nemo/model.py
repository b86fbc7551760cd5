"""Their model, and what changes it."""

from recipe_components.nemo.section import KERNELS, Options, Section
from recipe_engine.config.tree import Node

NAME = "pretrained_model_name_or_path"
_KERNEL_KEYS = ("force_hf", "use_liger_kernel", "use_sdpa_patching", "sdpa_method", "output_hidden_states", "use_cache")
_BACKEND_KEYS = (
    "attn",
    "linear",
    "rms_norm",
    "rope_fusion",
    "experts",
    "dispatcher",
    "enable_deepep",
    "gate_precision",
)
_BACKEND_SWITCHES = ("enable_fsdp_optimizations", "enable_hf_state_dict_adapter")
_SCHEMES = {
    "Int8DynActInt4WeightQATQuantizer": "int8_activations_int4_weights",
    "Int4WeightOnlyQATQuantizer": "int4_weights",
}


def model_slots(root: Section) -> Options:
    adapter = _adapter(root.section("peft"))
    slots = {"peft": adapter, "quantization": _quantization(root.section("quantization"))}
    slots |= {
        "qat": _qat(root.section("qat")),
        "fp8": _fp8(root.section("fp8")),
        "compile": _compile(root.section("compile")),
    }
    return _model(root.section("model")) | {name: options for name, options in slots.items() if options is not None}


def _model(model: Section) -> Options:
    kind, _, method = (target := model.target()).rpartition(".")
    if not kind.endswith("AutoModelForCausalLM") or method not in ("from_pretrained", "from_config"):
        model.refuse_target(target, "model")
        return {"model": {NAME: "unknown"}}
    options = model.carry(NAME, "trust_remote_code", "revision", "cache_dir")
    is_pretrained = model.value("load_base_model", bool, method == "from_pretrained")
    source, changes = _config(model.section("config"))
    if is_pretrained:
        options = ({NAME: source} if source else {}) | options | ({"config": changes} if changes else {})
    elif (source or NAME in options) and changes:
        model.refuse("config", "changes a hub model's config for random weights. Give a model_type and all its sizes.")
    else:
        options["config"] = options.pop(NAME, None) or source or changes
    # Where our own attention does not suit a model, `eager` may be what keeps its soft caps or sinks.
    if model.peek("attn_implementation") == "eager":
        options |= model.carry("attn_implementation")
    model.adapt(KERNELS, "attn_implementation", *_KERNEL_KEYS)
    model.lack(
        "multi-token prediction", "num_nextn_predict_layers", "mtp_loss_scaling_factor", "mtp_use_repeated_layer"
    )
    backend = model.section("backend")
    backend.target()
    backend.lack("routing that ignores the router", "fake_balanced_gate")
    backend.lack("Transformer Engine's own 8-bit formats", "te_fp8")
    backend.adapt(KERNELS, *_BACKEND_KEYS, *_BACKEND_SWITCHES)
    if model.value("torch_dtype", str, "auto").removeprefix("torch.") in ("float32", "fp32"):
        return {"model": options, "precision": "fp32"}
    model.say(
        "torch_dtype", "precision is auto, so 16 bits on a GPU and fp32 on a CPU, and trained weights stay in fp32"
    )
    return {"model": options}


def _config(config: Section) -> tuple[Node | None, Options]:
    """The model that it is read from, and its own settings."""
    target, source = config.target(), config.take(NAME)
    config.adapt("it follows the model's own", "name_or_path", "trust_remote_code", "architectures")
    config.adapt(KERNELS, "_attn_implementation", "attn_implementation_new")
    config.lack("multi-token prediction", "num_nextn_predict_layers")
    if target.startswith("nemo_automodel"):
        config.say("_target_", "transformers' own code for this architecture is used, if it has some")
    if target and not target.endswith(".from_pretrained"):
        import transformers

        if not (kind := getattr(transformers, target.rpartition(".")[2], None)):
            config.refuse_target(target, "config")
        return None, {"model_type": getattr(kind, "model_type", "llama"), **config.carry(*config.unread)}
    return source, config.carry(*config.unread)


def _adapter(peft: Section) -> Options | None:
    if not peft:
        return None
    if not (target := peft.target()).endswith("PeftConfig") and target:
        peft.refuse_target(target, "adapter")
    options = {"rank": 8, "alpha": 32} | peft.carry("alpha", "dropout", "use_dora", "exclude_modules", rank="dim")
    targets, is_all = peft.take("target_modules"), peft.value("match_all_linear", bool, False)
    if is_all or (targets and targets.texts() in ("*", ["*"])):
        peft.say("match_all_linear" if is_all else "target_modules", "every linear layer is adapted but the head")
    elif targets and targets.value:
        options["target_modules"] = targets
    elif "exclude_modules" not in options:
        options["target_modules"] = "*_proj"
    peft.lack("a rank that is divided among the experts", "moe_rank_scaling")
    peft.adapt(KERNELS, "use_triton", "use_memory_efficient_lora")
    return options


def _quantization(section: Section) -> Options | None:
    is_4_bit, is_8_bit = (section.value(f"load_in_{bits}bit", bool, False) for bits in (4, 8))
    if not is_4_bit:
        section.adapt_rest("it is for 4 bits, which are off")
        if is_8_bit:
            section.say("load_in_8bit", "the weights are in int8, and the activations are not rounded")
        return {"quant_type": "int8"} if is_8_bit else None
    section.adapt("the run's precision is used", "bnb_4bit_compute_dtype")
    section.adapt("the codes are kept as bytes", "bnb_4bit_quant_storage")
    return section.carry(quant_type="bnb_4bit_quant_type", double_quant="bnb_4bit_use_double_quant")


def _is_on(section: Section) -> bool:
    if not (is_on := section.value("enabled", bool, False)):
        section.adapt_rest(f"{section.path} is not enabled")
    return is_on


def _qat(section: Section) -> Options | None:
    if not _is_on(section):
        return None
    quantizer = section.section("quantizer")
    if not (scheme := _SCHEMES.get((target := quantizer.target()).rpartition(".")[2])):
        quantizer.refuse_target(target, "quantizer")
        return None
    quantizer.say("_target_", f"the scheme is {scheme}, with symmetric weights, on the layers of the blocks")
    return (
        {"scheme": scheme, "group_size": 256}
        | quantizer.carry(group_size="groupsize")
        | section.carry("fake_quant_after_n_steps")
    )


def _fp8(section: Section) -> Options | None:
    if not _is_on(section):
        return None
    options = section.carry("recipe_name", fsdp_all_gather="enable_fsdp_float8_all_gather")
    if section.value("emulate", bool):
        options["emulate"] = True
    else:
        section.say("emulate", "float8 is emulated where the device has none")
    # Theirs are parts of names, and the head is left alone anyway.
    if names := [f"*{name}*" for name in section.take("filter_fqns", Node([], "")).texts() if name != "lm_head"]:
        options["exclude_modules"] = names
    section.adapt(
        "the scales are precomputed whenever weights are gathered in float8", "precompute_float8_dynamic_scale_for_fsdp"
    )
    section.adapt(KERNELS, "force_recompute_fp8_weight_in_bwd")
    return options


def _compile(section: Section) -> Options | None:
    if not _is_on(section):
        return None
    section.adapt(
        "each block is compiled by itself, for any length",
        "mode",
        "fullgraph",
        "dynamic",
        "options",
        "dynamo_cache_size_limit",
    )
    return section.carry("backend")
