"""The four parts of a diffusion recipe need each other, and `check` names whichever is missing."""

DENOISER = "a diffusion model"
DENOISING = "a denoising objective"
LATENTS = "cached latents"
BUCKETS = "batches of one shape"
