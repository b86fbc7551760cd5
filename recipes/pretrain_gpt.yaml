# A small GPT from scratch, on bytes. About a minute on two cores.
model:
  _target_: recipe_components.models.GPT
  hidden_size: 128
  num_hidden_layers: 4
  num_attention_heads: 4
# For a Llama instead: model: {config: {model_type: llama, vocab_size: 259, hidden_size: 128, ...}}

tokenizer:
  _target_: recipe_components.models.ByteTokenizer

# The bundled examples are model-written. Point `path` at text of your own, or at token shards.
dataset:
  _target_: recipe_components.data.PretrainingDataset
  path: ${bundled:examples/data/train.jsonl}
  sequence_length: 128
  validation_tokens: 4096

optimizer:
  _target_: torch.optim.AdamW
  lr: 3e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1

lr_scheduler:
  lr_decay_style: wsd
  lr_warmup_ratio: 0.05

clip_grad_norm:
  max_norm: 1.0

step_scheduler:
  global_batch_size: 16
  local_batch_size: 16
  max_tokens: 400_000
  val_every_steps: 50
  ckpt_every_minutes: 10

checkpoint:
  keep_last: 1
