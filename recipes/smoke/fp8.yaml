# Matmuls in float8, which is emulated on a device that has none.
_base_: smoke/full

fp8: {recipe_name: rowwise}
