"""From source files to task batches."""

# These are here so that `prepare --help` can show them without importing NumPy and Pillow.
SPLITS = ("train", "val", "test")
SHORTER_SIDE = 512
