"""Their data sets, tokenizers and loaders."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from recipe_components.nemo.model import NAME
from recipe_components.nemo.section import Options, Section
from recipe_engine.config.tree import Node

_OURS = "recipe_components.data"
_NO_PADDING = "nothing is padded, which changes no result"
_FILE = re.compile(r".*\.(jsonl?|csv|tsv|parquet)(\.gz)?", re.IGNORECASE)


def data_slots(root: Section) -> Options:
    """Translate the data's sections, with `val_batch_size`, which belongs to our step scheduler."""
    tokenizer = _tokenizer(root.section("tokenizer"))
    names = [name for name in root.unread if name == "dataset" or name.startswith("validation_dataset")]
    slots = {name: _dataset(root.section(name), tokenizer) for name in names}
    validation = root.section("validation_dataloader")
    validation.adapt("validation scores every example once, in order", "drop_last", "shuffle")
    slots |= validation.carry(val_batch_size="batch_size")
    _read_loader(validation)
    validation.adapt("the training loader's are used", "num_workers")
    return slots | {
        "tokenizer": tokenizer,
        "dataloader": _loader(root.section("dataloader"), root.section("packed_sequence")),
    }


def _tokenizer(section: Section) -> Options:
    section.target()
    for name in ("add_bos_token", "add_eos_token"):
        if (is_on := section.value(name, bool)) is False:
            section.refuse(
                name, "is false, and recipe-run always begins a text as its tokenizer does and ends it. Remove it."
            )
        elif is_on:
            section.say(name, "a text begins as its tokenizer begins it, and has the end token")
    return section.carry(NAME, "trust_remote_code", "revision")


def _dataset(section: Section, tokenizer: Options) -> Options:
    """A tokenizer or a chat template that it names is added to the run's one."""
    if not (read := _KINDS.get((target := section.target()).rpartition(".")[2])):
        section.refuse_target(target, "data set")
        return {"_target_": f"{_OURS}.RandomTokens", "vocab_size": 1}
    options = read(section)
    for name, node in (_tokenizer(section.section("tokenizer")) | section.carry("chat_template")).items():
        first: Any = tokenizer.setdefault(name, node)
        if first.plain != node.plain:
            section.refuse("", f"has another {name} than the rest of the recipe, and a run has one tokenizer.", node)
    return options


def _located(section: Section, key: str, otherwise: str | None = None) -> Options:
    """Return where a data set's rows are, with the options that NeMo's data sets share."""
    options = section.carry(max_rows="limit_dataset_samples") | section.carry(max_rows="num_samples_limit")
    section.adapt(_NO_PADDING, "padding", "pad_to_max_length")
    if (truncation := section.take("truncation")) and truncation.plain not in (False, "do_not_truncate"):
        options |= section.carry(max_length="seq_length")
    section.adapt("without truncation it only pads, and nothing is padded", "seq_length")
    if (place := section.take(key, otherwise and Node(otherwise, section.node.origin))) is None:
        section.refuse(key, "is missing. Name a data set on the hub, a folder or a file.")
        return {"_target_": f"{_OURS}.HubDataset", "name": "unknown"}
    if isinstance(place.value, str) and not _FILE.fullmatch(place.value) and not Path(place.value).is_file():
        return {"_target_": f"{_OURS}.HubDataset", "name": place} | section.carry("split", subset="name") | options
    split = section.value("split", str, "")
    if first := re.fullmatch(r"\w+\[:(\d+)\]", split):
        options.setdefault("max_rows", int(first[1]))
    elif "[" in split:
        section.refuse("split", "is a slice that cannot be taken of a file. Name the file's folder, or split the file.")
    elif split:
        section.say("split", "a file is read whole")
    return {"_target_": f"{_OURS}.ChatDataset", "path": place} | options


def _squad(section: Section) -> Options:
    options = _located(section, "dataset_name", "rajpurkar/squad")
    if "chat_template" in section.unread:
        section.say("chat_template", "the context is the system message, and the question the user's")
        return options | {"columns": {"system": "context", "question": "question", "answer": "answers.text.0"}}
    return options | {
        "format": {"prompt": "Context: {context} Question: {question} Answer:", "completion": " {answers.text.0}"}
    }


def _hellaswag(section: Section) -> Options:
    section.adapt("no code of a data set's is run", "trust_remote_code")
    return _located(section, "path_or_dataset") | {"format": {"prompt": "{ctx}", "completion": " {endings[label]}"}}


def _chat(section: Section) -> Options:
    section.lack("reasoning that is shown but not taught", "mask_reasoning_content")
    section.adapt("the split is taken in the data's own order, and then shuffled by the run's seed", "shuffle_seed")
    return _located(section, "path_or_dataset_id")


# Our data sets would put columns of these names into the conversation, and theirs reads only those that are mapped.
_NO_OTHER_COLUMNS = dict.fromkeys(("system", "context", "input", "history"), "")


def _column_mapped(section: Section) -> Options:
    options, mapping = _located(section, "path_or_dataset_id"), section.section("column_mapping")
    columns = {name: own for name in ("context", "question", "answer") if (own := mapping.value(name, str))}
    if "answer" not in columns or len(columns) < 2:
        section.refuse("column_mapping", "needs an answer, and a question or a context.")
        return options
    if not section.value("answer_only_loss_mask", bool, True):
        options["train_on"] = "everything"
    prompt, answer = (
        " ".join(f"{{{own}}}" for name, own in columns.items() if name != "answer"),
        f"{{{columns['answer']}}}",
    )
    if section.value("use_hf_chat_template", bool, False):
        return options | {"format": {"question": prompt, "answer": answer} | _NO_OTHER_COLUMNS}
    return options | {"format": {"prompt": prompt, "completion": f" {answer}", "system": ""}}


def _mock(section: Section) -> Options:
    section.adapt("step_scheduler sets the batch sizes", "batch_size")
    sizes = section.carry("vocab_size", sequence_length="seq_len", num_examples="num_samples")
    return {"_target_": f"{_OURS}.RandomTokens", "vocab_size": 100} | sizes


_KINDS: dict[str, Callable[[Section], Options]] = {
    "make_squad_dataset": _squad,
    "HellaSwag": _hellaswag,
    "ChatDataset": _chat,
    "ColumnMappedTextInstructionDataset": _column_mapped,
    "MockIterableDataset": _mock,
}


def _loader(loader: Section, packing: Section) -> Options:
    _read_loader(loader)
    loader.lack("an epoch's short last step to be dropped", "drop_last")
    loader.adapt("step_scheduler sets the batch sizes", "batch_size")
    options = {"shuffle": False} | loader.carry("shuffle", "num_workers")
    if not (size := packing.value("packed_sequence_size", int, 0)):
        packing.adapt_rest("packing is off")
        return options
    packing.lack("examples that are cut between two packs", "split_across_pack")
    packing.say("packed_sequence_size", "examples go to the packs that they fit best, and batch sizes count packs")
    packing.adapt("each example attends only to itself", "packing_strategy")
    return options | {"pack_length": size} | packing.carry("max_packs")


def _read_loader(loader: Section) -> None:
    if (target := loader.target()) and not target.endswith("DataLoader"):
        loader.refuse_target(target, "loader")
    loader.adapt("it changes no result", "pin_memory", "persistent_workers", "prefetch_factor")
    if isinstance(loader.peek("collate_fn"), dict):
        collater = loader.section("collate_fn")
        name = collater.target()
        collater.adapt(_NO_PADDING, "pad_seq_len_divisible")
    else:
        name = loader.value("collate_fn", str, "")
    if name.endswith(("default_collater", "packed_sequence_thd_collater")):
        loader.say("collate_fn", _NO_PADDING)
    elif name:
        loader.refuse("collate_fn", f"is {name}, and recipe-run has no such way of making batches.")
