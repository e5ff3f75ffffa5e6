"""How large a model may be. Each limit is far above real use; `docs/file-format.md` lists them."""

MOST_HEADER_BYTES = 32 << 20
MOST_STEPS = 50_000
MOST_STORES = 64  # In one step.
MOST_NODES = 4096  # In one expression.
MOST_STEP_NODES = 16_384
MOST_MODEL_NODES = 1_000_000
MOST_ELEMENTS = 2**40
MOST_AXES = 16
MOST_CHANNELS = 2**24
LARGEST_WINDOW_FIELD = 2**30
