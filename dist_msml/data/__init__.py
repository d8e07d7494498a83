"""From source files to task batches."""
