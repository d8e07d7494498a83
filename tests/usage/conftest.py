import numpy as np
import pytest
from PIL import Image

from tests.support import tiny_run

SHOTS = {"bars": 1, "dots": 3, "net": 4}


def drawing(kind, seed):
    """A grey picture of one of three patterns, with noise."""
    y, x = np.mgrid[:32, :32]
    ink = {"bars": x % 16 < 6, "dots": (x % 16 > 9) & (y % 16 > 9), "net": (x % 16 < 4) | (y % 16 < 9)}[kind]
    noise = np.random.default_rng(seed).integers(0, 40, ink.shape)
    return (255 - 200 * ink - noise).astype(np.uint8)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """support/<class>/ with uneven shots, and new/<class>-<number>.png"""
    root = tmp_path_factory.mktemp("photos")
    (root / "new").mkdir()
    for kind, shots in SHOTS.items():
        (root / "support" / kind).mkdir(parents=True)
        for index in range(shots):
            Image.fromarray(drawing(kind, index)).save(root / "support" / kind / f"{index}.png")
        for index in range(3):
            Image.fromarray(drawing(kind, 100 + index)).save(root / "new" / f"{kind}-{index}.png")
    return root


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Gives the folder of a tiny finished run with these overrides. Tests must leave it as it is."""
    folders = {}

    def folder(*overrides):
        if overrides not in folders:
            folders[overrides] = tmp_path_factory.mktemp("run")
            tiny_run(
                folders[overrides], "pretrain.epochs=0", "train.steps=2", "eval.val_episodes=2", *overrides
            )
        return folders[overrides]

    return folder
