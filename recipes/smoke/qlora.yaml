# LoRA on swapped weights of four bits.
_base_: smoke/full

quantization: {quant_type: nf4}
peft: {rank: 4}
swap: {prefetch: 1}
