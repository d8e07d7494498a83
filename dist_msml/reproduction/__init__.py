"""The tables of results, and how their runs are made."""
