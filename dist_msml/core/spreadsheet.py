"""Users' text in a CSV file stays text."""

import re

FORMULA = r"\s*[=+\-@]|[\t\r]"  # a spreadsheet would compute a cell that starts so


def path_cell(path: str) -> str:
    """Still the same path, and never a formula."""
    return f"./{path}" if re.match(FORMULA, path) else path


def label_cell(label: str) -> str:
    """Never a formula. A signed number is none."""
    return f"'{label}" if re.match(FORMULA, label) and not re.fullmatch(r"[+-]\d+(\.\d+)?", label) else label
