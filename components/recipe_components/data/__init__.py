"""Data sets, and the loader that makes micro-batches of them."""

from recipe_components.data.chat_dataset import ChatDataset
from recipe_components.data.hub_dataset import HubDataset
from recipe_components.data.loader import PackedLoader
from recipe_components.data.pretraining_dataset import PretrainingDataset

__all__ = ["ChatDataset", "HubDataset", "PackedLoader", "PretrainingDataset"]
