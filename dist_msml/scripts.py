"""Write out the SLURM and launch scripts as launch/, and the W&B sweeps as configs/sweeps/."""

import argparse
from pathlib import Path

from dist_msml.core.errors import UserError, reported_errors, say, some

PACKAGE = Path(__file__).parent
#: Each folder as the docs name it, and where the package has it.
FOLDERS = {"launch": PACKAGE / "launch", "configs/sweeps": PACKAGE / "recipes" / "sweeps"}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="dist-msml scripts", description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", metavar="DIR", nargs="?", type=Path, default=Path(), help="default: here")
    root = parser.parse_args(argv).folder
    files = {
        root / name / file.name: file.read_bytes()
        for name, folder in FOLDERS.items()
        for file in folder.iterdir()
    }
    with reported_errors():
        if changed := [
            path for path, content in files.items() if path.exists() and path.read_bytes() != content
        ]:
            raise UserError(
                f"these files differ, and may hold your changes: {some(changed)}. Name another DIR."
            )
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            if content.startswith(b"#!"):
                path.chmod(path.stat().st_mode | 0o111)
        say(
            f"Wrote {' and '.join(str(root / name) for name in FOLDERS)}. Submit jobs from {root.absolute()}."
        )


if __name__ == "__main__":
    main()
