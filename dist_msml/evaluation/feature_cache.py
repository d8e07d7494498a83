"""Features on disk, under a hash of all that decides them, for every later method, shot and command."""

import hashlib
import json

import numpy as np
import torch
import xxhash
from torch import Tensor

from dist_msml.core.plugins import own_code_hash
from dist_msml.core.world import World
from dist_msml.data.augment import ROTATIONS
from dist_msml.data.cache import Cache, RowFile
from dist_msml.data.pool import Pool
from dist_msml.models.backbone import Backbone
from dist_msml.settings import DataSettings


class FeatureCache:
    """The float32 features of any rows of a pool. Every rank makes one, as the weights may be sharded."""

    def __init__(self, backbone: Backbone, pool: Pool, data: DataSettings, world: World) -> None:
        parts = [
            (backbone.definition, repr(backbone), backbone.features, backbone.mirror, weights_hash(backbone)),
            (pool.identity, data.size, data.mean, data.std),
            (world.precision, world.device.type, torch.backends.cudnn.conv.fp32_precision),  # type: ignore[attr-defined]
            (torch.__version__, own_code_hash("data", "models")),
        ]
        key = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
        self._file = RowFile(Cache(data.cache_gb * 1e9), f"features/v1/{key}.raw", ROTATIONS * len(pool))

    def read(self, rows: np.ndarray, features: Tensor) -> np.ndarray:
        """Fill features [len(rows), d] on the host, and say which were found."""
        return np.array(self._file.read(rows.tolist(), _views(features)))

    def add(self, rows: np.ndarray, features: Tensor) -> None:
        self._file.add(rows.tolist(), _views(features.cpu()))


def weights_hash(backbone: Backbone) -> str:
    digest = xxhash.xxh3_128()
    for name, tensor in backbone.state_dict().items():
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _views(features: Tensor) -> list[memoryview]:
    return [row.data for row in features.view(torch.uint8).numpy()]
