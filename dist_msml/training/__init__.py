"""Loops, engines, checkpoints and logging."""
