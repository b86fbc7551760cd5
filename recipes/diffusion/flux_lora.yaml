# LoRA for FLUX.1-dev on one small card. It has never run on real weights or on a GPU.
model:
  _target_: recipe_components.diffusion.DiffusionModel
  pretrained_model_name_or_path: black-forest-labs/FLUX.1-dev

peft:
  rank: 16

# Point `path` at a folder of your own: images, each with its caption in a .txt beside it.
dataset:
  _target_: recipe_components.diffusion.MediaDataset
  path: ${bundled:examples/captioned/train}
  resolutions: [512, 768]
  caption_dropout: 0.05
  swap_encoders: true

dataloader:
  _target_: recipe_components.diffusion.BucketLoader
  image_batch_size: 1

objective:
  _target_: recipe_components.diffusion.Denoising
  timestep_sampling: logit_normal
  shift: resolution
  guidance: 1.0

swap:
  memory: 10GiB
  # storage_dtype: fp8  # halves the bytes that move, and rounds the frozen weights

optimizer:
  _target_: torch.optim.AdamW
  lr: 1e-4

lr_scheduler:
  lr_decay_style: constant
  lr_warmup_steps: 50

clip_grad_norm:
  max_norm: 1.0

step_scheduler:
  global_batch_size: 2  # batches of the dataloader's
  max_steps: 1500
  ckpt_every_steps: 250

checkpoint:
  keep_last: 2

callbacks:
  sample_images:
    prompts: [red circle]
    every: 250
