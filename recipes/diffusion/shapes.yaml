# A small flow model from scratch, on the pictures that examples/draw_captioned.py drew. It needs no download.
model:
  _target_: recipe_components.diffusion.DiffusionModel
  family: recipe_components.diffusion.Pixels

dataset:
  _target_: recipe_components.diffusion.MediaDataset
  path: ${bundled:examples/captioned/train}
  resolutions: 32
  caption_dropout: 0.1

validation_dataset:
  _target_: recipe_components.diffusion.MediaDataset
  path: ${bundled:examples/captioned/validation}
  resolutions: 32

dataloader:
  _target_: recipe_components.diffusion.BucketLoader
  image_batch_size: 12

objective:
  _target_: recipe_components.diffusion.Denoising
  shift: 4

optimizer:
  _target_: torch.optim.AdamW
  lr: 1e-3

lr_scheduler:
  lr_decay_style: cosine
  lr_warmup_ratio: 0.05

clip_grad_norm:
  max_norm: 1.0

step_scheduler:
  global_batch_size: 1  # batches of the dataloader's
  max_steps: 2000
  val_every_steps: 500

callbacks:
  sample_images:
    prompts: [red circle, green square, blue triangle, orange square, blue circle, red triangle]
    every: 500
    width: 32
    height: 32
    guidance_scale: 2
    shift: 4
