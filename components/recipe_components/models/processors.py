"""Processors, which turn text and images into a model's inputs."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

from pydantic import PositiveInt

from recipe_components.models.hub import hub_errors
from recipe_components.traits import SEES_IMAGES
from recipe_engine import OptionError, Recipe
from recipe_engine.config.values import NameOrPath
from recipe_engine.errors import suggest

_NAME = "pretrained_model_name_or_path"
_CHATML_WITH_IMAGES = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% if turn.content is string %}{{ turn.content }}{% else %}"
    "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@runtime_checkable
class MakesProcessor(Protocol):
    """The class of a model whose inputs need a processor of its own kind."""

    def make_processor(self, recipe: Recipe) -> Any:
        """Make it, as a static method, since the data needs it before the model is built."""


def Processor(recipe: Recipe, pretrained_model_name_or_path: NameOrPath | None = None, **settings: Any) -> Any:
    """A Hugging Face processor, or None unless the model sees images. Its tokenizer is the run's.

    A model's component may make another kind, with a static `make_processor(recipe)`.

    Args:
        pretrained_model_name_or_path: A processor on the hub, or a folder. By default, the model's.
        settings: Those of the processor or of its image processor to change, such as `do_image_splitting`.
    """
    if isinstance(kind := recipe.specs["model"].kind, MakesProcessor):
        with recipe.specs["model"].blamed():
            return kind.make_processor(recipe)
    if not recipe.provides(SEES_IMAGES):
        return None
    from transformers import AutoProcessor

    model = recipe.specs["model"].options
    name = pretrained_model_name_or_path or model.get(_NAME) or model.get("config")
    if not isinstance(name, str):
        raise OptionError(_NAME, "is needed, because the model names none. Or use models.ByteProcessor.")
    hub = {"cache_dir": model.get("cache_dir"), "trust_remote_code": False}
    if not pretrained_model_name_or_path:
        hub |= {key: model[key] for key in ("revision", "trust_remote_code") if model.get(key)}
    try:
        with hub_errors("", name):
            processor = AutoProcessor.from_pretrained(name, **hub, **settings)
    except ImportError as error:
        lacking = "torchvision" if "torchvision" in str(error).lower() else error.name or "pillow"
        raise OptionError("", f"names {name}, whose processor needs {lacking}. Install that.") from error
    if not (hasattr(processor, "image_processor") and getattr(processor, "image_token", None)):
        raise OptionError("", f"names {name}, which has no processor that marks the place of an image in a text.")
    known = [*inspect.signature(type(processor)).parameters, *processor.image_processor.valid_kwargs.__annotations__]
    for key in settings.keys() - set(known):
        raise OptionError(key, f"is not a setting of {type(processor).__name__}.{suggest(key, known)}")
    processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
    return processor


def _unused_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
    if (
        any(value is not None for value in options.values())
        and "model" in recipe.specs
        and not recipe.provides(SEES_IMAGES)
    ):
        yield OptionError("", "is for images. Set model._target_ to recipe_components.models.VisionLanguageModel.")


vars(Processor)["check_options"] = _unused_options


def ByteProcessor(image_size: PositiveInt = 16, patch_size: PositiveInt = 8) -> Any:
    """`ByteTokenizer` with `<image>` as token 259, and square images. For a LLaVA from a config.

    Args:
        image_size: The side that images are resized to, in pixels. It must be that of the model's `vision_config`.
        patch_size: The side of the square that becomes one token. So must this.
    """
    from transformers import CLIPImageProcessorPil, LlavaProcessor

    from recipe_components.models.tokenizers import ByteTokenizer

    tokenizer, square = ByteTokenizer(_CHATML_WITH_IMAGES), {"height": image_size, "width": image_size}
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    pixels = CLIPImageProcessorPil(size=square, do_center_crop=False)
    return LlavaProcessor(pixels, tokenizer, patch_size, "default", _CHATML_WITH_IMAGES, num_additional_image_tokens=1)
