# Full training of a tiny random Llama. Like all smoke recipes, it runs offline in seconds.
model:
  config:
    model_type: llama
    vocab_size: 259
    hidden_size: 32
    intermediate_size: 64
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 2
    bos_token_id: 1
    eos_token_id: 2

tokenizer:
  _target_: recipe_components.models.ByteTokenizer

dataset:
  path: ${bundled:examples/data/train.jsonl}

validation_dataset:
  path: ${bundled:examples/data/validation.jsonl}

optimizer:
  _target_: torch.optim.AdamW
  lr: 3e-3

step_scheduler:
  global_batch_size: 4
  local_batch_size: 2
  max_steps: 6
