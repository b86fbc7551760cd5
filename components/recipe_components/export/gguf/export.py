"""A run's model as a folder with a GGUF file and a Modelfile."""

import logging
from pathlib import Path

from recipe_components.export.base_files import base_files, copy_files, is_licence
from recipe_components.export.card import write_card
from recipe_components.export.gguf.contents import (
    ADAPTER_FILE,
    BASE_FILE,
    MODEL_FILE,
    adapter_contents,
    model_contents,
)
from recipe_components.export.gguf.families import caveats_of
from recipe_components.export.gguf.writing import write_gguf
from recipe_components.export.loading_lines import Usage
from recipe_components.export.modelfile import write_modelfile
from recipe_components.export.own_files import result_folder
from recipe_components.export.quantizations import FLOAT_TYPES
from recipe_components.export.trained import Trained
from recipe_components.models.info import text_config
from recipe_components.traits import FAKE_QUANTIZED
from recipe_engine import RecipeError

log = logging.getLogger(__name__)


def export_gguf(trained: Trained, path: Path, merge: bool, quantization: str, with_base: bool) -> None:
    """Write the adapter if there is one and it is not to be merged, and else the whole model."""
    is_adapter, model = bool(trained.model.adapter_configs) and not merge, model_contents(trained, merge)
    if is_adapter and not with_base and quantization not in FLOAT_TYPES:
        raise RecipeError(f"--quantize {quantization} is for a whole model. Add --merge, or --with-base.")
    adapter, name = adapter_contents(trained, model) if is_adapter else None, BASE_FILE if is_adapter else MODEL_FILE
    with result_folder(path) as folder:
        if adapter:
            own = quantization if quantization in FLOAT_TYPES else "f16"
            write_gguf(folder / ADAPTER_FILE, adapter.metadata, adapter.tensors, own)
        if with_base or not adapter:
            write_gguf(folder / name, model.metadata, model.tensors, quantization)
            _copy_licence(trained, folder)
        caveats = write_modelfile(trained, folder, f"./{name}", f"./{ADAPTER_FILE}" if adapter else None)
        trained.record.write(folder, trained.recipe.secrets)
        write_card(trained, folder, is_adapter, _usage(name, is_adapter, with_base))
    for caveat in (*caveats_of(text_config(trained.model.module)), *caveats):
        log.warning(caveat)
    if trained.recipe.provides(FAKE_QUANTIZED):
        log.warning("The run was trained for torchao's rounding, and llama.cpp's is another.")
    if adapter and not with_base:
        log.info(f"This is the adapter alone. Put its base beside it as {BASE_FILE}, or export with --with-base.")


def _copy_licence(trained: Trained, folder: Path) -> None:
    if (source := trained.model.source).pretrained and source.pretrained.folder and source.name:
        files = base_files(source.pretrained.folder, source.name, source.options)
        copy_files({name: path for name, path in files.items() if is_licence(name)}, folder)


def _usage(name: str, is_adapter: bool, with_base: bool) -> Usage:
    lines = [
        f"llama-server -m {name}" + (f" --lora {ADAPTER_FILE}" if is_adapter else ""),
        "# or",
        "ollama create my-model -f Modelfile",
        "ollama run my-model",
    ]
    return Usage("gguf", "sh", [f"# Put the base here as {name}.", *lines] if is_adapter and not with_base else lines)
