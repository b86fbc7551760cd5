# Teaches SmolVLM to list the shapes in a picture as JSON. examples/draw_shapes.py drew the pictures.
model:
  _target_: recipe_components.models.VisionLanguageModel
  pretrained_model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct

processor:
  do_image_splitting: false  # or a small picture would become 13 tiles

# vision_tower, connector and language_model: whichever is in neither list stays frozen.
peft:
  rank: 16
  target_modules: [language_model]
  modules_to_save: [connector]

param_groups:
  connector: {patterns: [connector], lr: 2e-5}

dataset:
  _target_: recipe_components.data.ImageTextDataset
  path: ${bundled:examples/shapes/train.jsonl}
  max_length: 1024

validation_dataset:
  _target_: recipe_components.data.ImageTextDataset
  path: ${bundled:examples/shapes/validation.jsonl}

optimizer:
  _target_: torch.optim.AdamW
  lr: 1e-3

lr_scheduler:
  lr_decay_style: cosine
  lr_warmup_steps: 2

clip_grad_norm:
  max_norm: 1.0

step_scheduler:
  global_batch_size: 4
  local_batch_size: 2
  max_steps: 16
  val_every_steps: 8
  ckpt_every_steps: 8

checkpoint:
  keep_last: 1
