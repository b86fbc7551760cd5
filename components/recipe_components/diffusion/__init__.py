"""Image and video diffusion models, from diffusers."""

from recipe_components.diffusion.dataset import MediaDataset
from recipe_components.diffusion.family import Family, Request
from recipe_components.diffusion.image_families import SD3, SDXL, Chroma, Flux, HiDream, Lumina2
from recipe_components.diffusion.loader import BucketLoader
from recipe_components.diffusion.model import DiffusionModel
from recipe_components.diffusion.objective import Denoising
from recipe_components.diffusion.pixels import Pixels
from recipe_components.diffusion.samples import SampleImages
from recipe_components.diffusion.video_families import Cosmos, CosmosPredict2, HunyuanVideo, LTXVideo, Wan

__all__ = [
    "SD3",
    "SDXL",
    "BucketLoader",
    "Chroma",
    "Cosmos",
    "CosmosPredict2",
    "Denoising",
    "DiffusionModel",
    "Family",
    "Flux",
    "HiDream",
    "HunyuanVideo",
    "LTXVideo",
    "Lumina2",
    "MediaDataset",
    "Pixels",
    "Request",
    "SampleImages",
    "Wan",
]
