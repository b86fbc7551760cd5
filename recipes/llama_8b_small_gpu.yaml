# LoRA on an 8B Llama in 6 GiB of a GPU's memory. It passes `check`, but has not been run.
# The blocks are kept in the host's memory if it has room for them, and else read from the model's files.
model:
  # Gated: accept its licence on the hub, then run `hf auth login`.
  pretrained_model_name_or_path: meta-llama/Llama-3.1-8B-Instruct

peft:
  rank: 16

swap:
  memory: 6GiB

# The bundled examples are model-written. Point `path` at a file of your own.
dataset:
  path: ${bundled:examples/data/train.jsonl}
  max_length: 1024

validation_dataset:
  path: ${bundled:examples/data/validation.jsonl}
  max_length: 1024

optimizer:
  _target_: torch.optim.AdamW
  lr: 2e-4

lr_scheduler:
  lr_decay_style: cosine
  lr_warmup_ratio: 0.05

clip_grad_norm:
  max_norm: 1.0

step_scheduler:
  global_batch_size: 16
  # Every micro-batch reads the whole model twice, so make it as large as memory allows. Use 1 for long examples.
  local_batch_size: 8
  num_epochs: 1
  val_every_steps: 50
  ckpt_every_steps: 50

checkpoint:
  keep_last: 2
