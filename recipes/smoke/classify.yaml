# A tiny random BERT that classifies.
_base_: classify

model:
  pretrained_model_name_or_path: null
  config: {model_type: bert, vocab_size: 259, hidden_size: 32, intermediate_size: 64, num_hidden_layers: 2, num_attention_heads: 4}

tokenizer:
  _target_: recipe_components.models.ByteTokenizer

peft: null
optimizer: {lr: 5e-3}
