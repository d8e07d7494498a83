"""Classifiers for a user's own images."""
