"""metrics.jsonl, a line for each logged step."""

import json
import os
from pathlib import Path
from typing import Any

from dist_msml.core.files import named


class MetricsFile:
    def __init__(self, path: Path, length: int) -> None:
        """Open the file as it was when it had `length` bytes, so that a resumed run logs no step twice."""
        self.path = path
        with path.open("ab") as file:
            file.truncate(min(length, file.tell()))

    def append(self, row: dict[str, Any]) -> None:
        length = self.path.stat().st_size
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row) + "\n")
        except OSError as error:
            os.truncate(self.path, length)  # a full disk leaves no half line
            raise named(error, self.path) from None

    def sync(self) -> int:
        """Put the file on disk, and return its length."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())
            return file.tell()
