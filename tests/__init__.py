import gc

# Importing torch and transformers makes millions of lasting objects, and every rank and worker does it.
# At the usual threshold, a tenth of that time goes into searching them for garbage.
gc.set_threshold(100_000)
