"""The traits that components ask each other about, so that no check depends on which slot holds a feature."""

# Of transforms.
FROZEN = "frozen weights"
ADAPTER = "an adapter"
QUANTIZED = "quantized weights"
FAKE_QUANTIZED = "fake quantization"
FLOAT8 = "float8 matmuls"
RECOMPUTED = "activation checkpointing"
COMPILED = "compiled blocks"
SWAPPED = "swapped weights"

# Of models.
SEES_IMAGES = "a model that sees images"
CLASSIFIER = "a classifier"
SCORER = "a model that scores replies"
DENOISER = "a diffusion model"

# Of data sets and loaders.
IMAGES = "examples with images"
LABELS = "labelled texts"
LATENTS = "cached latents"
PREFERENCES = "preference data"
PROMPTS = "prompts to reply to"
BUCKETS = "batches of one shape"

# Of rollouts.
ROLLOUTS = "the model's own samples"

# Of objectives.
REWARDED = "an objective that learns from rewards"
CLASSIFYING = "a classifying objective"
DENOISING = "a denoising objective"
PAIRWISE = "an objective that compares pairs"
LOSS_WEIGHTS = "loss weights"
SHARED_TOKENS = "tokens shared among ranks"

# Of optimizers.
STEPS_EACH_MICROBATCH = "an update for each micro-batch"

# Of parameter groups.
GROUPS_BY_ADAPTER = "groups that follow the adapter's options"

# Of executors and callbacks.
PIPELINE_SCHEDULES = "pipeline schedules"
WHOLE_STEPS = "an executor that shows it each step whole"
RESULT = "an exported result"
