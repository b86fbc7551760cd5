"""The names that `--quantize` takes. The command line reads them before anything heavy is imported."""

FLOAT_TYPES = ("f16", "bf16", "f32")
# llama.cpp's own program makes these.
K_TYPES = ("q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k")
QUANTIZATIONS = (*FLOAT_TYPES, "q8_0", "q4_0", *K_TYPES)
