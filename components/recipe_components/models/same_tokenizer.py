"""Checks that an entry of `models` reads the run's tokens as the trained model does."""

from typing import Any

from recipe_components.models.configs import NAME
from recipe_components.models.new_tokens import TokenizerInfo, added_texts
from recipe_components.models.processors import Processor
from recipe_components.models.tokenizers import Tokenizer
from recipe_components.traits import SEES_IMAGES
from recipe_engine import OptionError, Recipe, RecipeError

# With one vocabulary, tokenizers may still differ in their merges, their normalizing, or a token that they begin with.
_TEXTS = (
    "Hello, World! It's 12,345.67",
    "  two spaces\n\n\tand a tab ",
    "naïve ﬁ 中文 🙂",
    "def f(x):\n    return x**2",
)
_CALL = {"type": "function", "id": "a1b2c3d4e", "function": {"name": "add", "arguments": {"a": 1}}}
_TOOL = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
_ASKED, _REPLY = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
_CONVERSATIONS: tuple[dict[str, Any], ...] = (
    {"conversation": [_ASKED], "add_generation_prompt": True},
    {"conversation": [{"role": "system", "content": "Be brief."}, _ASKED, _REPLY, _ASKED, _REPLY]},
    {"conversation": [_ASKED, _REPLY | {"reasoning_content": "Hm.", "thinking": "Hm."}] * 2},
    {
        "conversation": [_ASKED, _REPLY | {"tool_calls": [_CALL]}, {"role": "tool", "content": "1"}, _REPLY],
        "tools": [{"type": "function", "function": _TOOL}],
    },
)


def require_same_tokenizer(recipe: Recipe, name: str, tokenizer: Any, with_template: bool) -> None:
    """Refuse `models.<name>` if its tokenizer, or `with_template` its chat template, is not the run's.

    A model that comes with no tokenizer, or with no template, has nothing to compare.
    """
    spec, own = recipe.models[name].specs["model"], own_tokenizer(recipe.models[name])
    if own is None or not hasattr(tokenizer, "get_vocab"):
        return
    # A recipe may name the teacher's tokenizer for the run, and the trained model must then know it too.
    trained = own_tokenizer(recipe) if recipe.specs["tokenizer"].options.get(NAME) else None
    if difference := _difference(tokenizer, own) or (trained and _vocabulary_difference(trained, own, tokenizer)):
        complaint = f"has another tokenizer than the run: {difference}. Name a model of the same family."
        raise RecipeError(spec.place(OptionError("", complaint)))
    slot = "processor" if recipe.provides(SEES_IMAGES) else "tokenizer"
    its_own = f"set {slot}.{NAME}: {spec.options[NAME]}"
    if known := [text for text in unlearned_texts(tokenizer) if text in own.get_vocab()]:
        problem = f"has learned the token {known[0]!r}, and would get a new row for it because the recipe adds it"
        raise RecipeError(spec.place(OptionError("", f"{problem}. To keep its row, also {its_own}")))
    if with_template and own.chat_template and _rendered(own) != _rendered(tokenizer):
        problem = "has another chat template than the run, so it would get prompts in a form that it does not know"
        remedy = f"To train with its template, {its_own}, and no tokenizer.chat_template."
        raise RecipeError(spec.place(OptionError("", f"{problem}. {remedy}")))


def unlearned_texts(tokenizer: Any) -> list[str]:
    """Return the tokens that the recipe adds and its tokenizer did not have. Each model's row for one starts anew."""
    new = (token for token, pieces in TokenizerInfo(tokenizer).new_tokens.items() if list(pieces) != [token])
    return [tokenizer.convert_ids_to_tokens(token) for token in new]


def own_tokenizer(recipe: Recipe) -> Any:
    """Return the tokenizer that comes with a recipe's model, if one does."""
    if not recipe.specs["model"].options.get(NAME):
        return None
    with recipe.specs["model"].blamed():
        return Tokenizer(recipe, Processor(recipe))


def _difference(ours: Any, theirs: Any) -> str | None:
    if difference := _vocabulary_difference(ours, theirs, ours):
        return difference
    added = added_texts(ours).values()
    texts = (text for text in _TEXTS if not any(token in text for token in added))
    return next(
        (f"it cuts {text!r} into other tokens" for text in texts if ours.encode(text) != theirs.encode(text)), None
    )


def _vocabulary_difference(ours: Any, theirs: Any, of_run: Any) -> str | None:
    """Describe the first token that differs. One that the recipe adds may be lacking, as every model gets its row."""
    here, there = ({token: text for text, token in own.get_vocab().items()} for own in (ours, theirs))
    added = {int(token): text for token, text in added_texts(of_run).items()}
    here, there = added | here, added | there
    token = min((token for token, _ in here.items() ^ there.items()), default=None)
    if token is None:
        return None
    return "token {} is {} there and {} here".format(
        token, *(repr(own[token]) if token in own else "missing" for own in (there, here))
    )


def _rendered(tokenizer: Any) -> list[str | None]:
    """Templates are compared by what they write, so that a copy in a file of the user's counts as the same."""
    texts: list[str | None] = []
    for arguments in _CONVERSATIONS:
        try:
            texts.append(tokenizer.apply_chat_template(**arguments, tokenize=False))
        except Exception:  # A template is a program, and may refuse a system message or tools in any way.
            texts.append(None)
    return texts
