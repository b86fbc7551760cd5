"""Data sets, and the loader that makes micro-batches of them."""

from recipe_components.data.chat_dataset import ChatDataset
from recipe_components.data.hub_dataset import HubDataset
from recipe_components.data.image_text_dataset import HubImageTextDataset, ImageTextDataset
from recipe_components.data.loader import PackedLoader
from recipe_components.data.mixture import Mixture
from recipe_components.data.preference_dataset import HubPreferenceDataset, PreferenceDataset
from recipe_components.data.pretraining_dataset import PretrainingDataset
from recipe_components.data.prompt_dataset import HubPromptDataset, PromptDataset
from recipe_components.data.public_sets import CORD, XLAM
from recipe_components.data.random_tokens import RandomTokens
from recipe_components.data.web_dataset import WebDataset

__all__ = [
    "CORD",
    "XLAM",
    "ChatDataset",
    "HubDataset",
    "HubImageTextDataset",
    "HubPreferenceDataset",
    "HubPromptDataset",
    "ImageTextDataset",
    "Mixture",
    "PackedLoader",
    "PreferenceDataset",
    "PretrainingDataset",
    "PromptDataset",
    "RandomTokens",
    "WebDataset",
]
