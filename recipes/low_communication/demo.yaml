# At every step, a replica sends 32 of every 4,096 cosine frequencies of its momentum.
_base_: low_communication/adamw

optimizer:
  _target_: recipe_components.optim.DeMo
  lr: 3e-3
  betas: null
  weight_decay: 0.1
  top_k: 32

clip_grad_norm: null
