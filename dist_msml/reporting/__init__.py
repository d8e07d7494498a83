"""Runs side by side: one HTML page, and its table as Markdown and LaTeX."""
