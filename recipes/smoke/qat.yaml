# Two plain steps, and then training for 4-bit weights. model/ is really quantized.
_base_: smoke/full

qat: {scheme: int8_activations_int4_weights, fake_quant_after_n_steps: 2}
