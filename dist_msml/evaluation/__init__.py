"""Scoring a method on episodes."""
