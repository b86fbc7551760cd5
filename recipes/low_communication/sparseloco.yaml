# As DiLoCo, but a replica sends only 128 of every 4,096 entries, at two bits each, and keeps the rest for later.
_base_: low_communication/diloco

optimizer:
  outer:
    _target_: recipe_components.optim.SparseLoCo
    _partial_: true
    lr: 1.0
    momentum: 0
    nesterov: null
    error_decay: 0.95
    top_k: 128
    use_quantization: true
    quantization_bins: 4
