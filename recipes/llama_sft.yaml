# LoRA on a small Llama, with its layers swapped: requests in, JSON out. Minutes on a laptop.
seed: 42
# output_dir: left out, each run gets a new outputs/llama_sft/<time>/. Given, a rerun resumes there.

model:
  _target_: recipe_components.models.CausalLM
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

peft:
  _target_: recipe_components.adapters.LoRA
  rank: 16
  alpha: 32

# The bundled examples are model-written. Point `path` at a file of your own.
dataset:
  _target_: recipe_components.data.ChatDataset
  path: ${bundled:examples/data/train.jsonl}
  max_length: 1024

validation_dataset:
  _target_: recipe_components.data.ChatDataset
  path: ${bundled:examples/data/validation.jsonl}
  max_length: 1024

# Replies to the validation prompts, and scores them. Add `path` for other rows, or `metrics: [exact_match, ...]`.
evaluators:
  task:
    _target_: recipe_components.evaluation.Evaluator
    max_rows: 32
    max_new_tokens: 48

dataloader:
  _target_: recipe_components.data.PackedLoader
  shuffle: true

optimizer:
  _target_: torch.optim.AdamW
  lr: 5e-4

lr_scheduler:
  lr_decay_style: cosine
  lr_warmup_steps: 3

clip_grad_norm:
  max_norm: 1.0

swap:
  _target_: recipe_components.swap.LayerSwap
  prefetch: 2

step_scheduler:
  _target_: recipe_components.schedule.StepScheduler
  global_batch_size: 8  # examples per optimizer step
  local_batch_size: 4   # examples per forward pass: changes memory, not the result
  max_steps: 30
  val_every_steps: 10
  ckpt_every_steps: 10

checkpoint:
  _target_: recipe_components.checkpoint.Checkpointer
  keep_last: 2
