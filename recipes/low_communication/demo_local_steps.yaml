# As SparseLoCo, but the entries are cosine frequencies, and are sent in full precision.
_base_: low_communication/sparseloco

optimizer:
  outer:
    use_dct: true
    use_quantization: null
    quantization_bins: null
