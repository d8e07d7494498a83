import time
from unittest import mock

import numpy as np
import torch

from dist_msml.data import decoded
from dist_msml.data.pool import Pool
from dist_msml.settings import DataSettings
from tests.data.layouts import SIDE


def pool_of(dataset, cache_gb=1):
    data = DataSettings(resize=SIDE, interpolation="bilinear", cache_gb=cache_gb)
    return Pool(dataset, ["train"], data, 10**9, torch.device("cpu"))


def until_workers_read(pool):
    """Yields all the rows of a pool that has no cache, until they have been decoded in another process."""
    for _ in range(300):
        with mock.patch.object(decoded, "decode_stored", wraps=decoded.decode_stored) as here:
            yield np.arange(len(pool))
        if not here.called:
            return
        time.sleep(0.2)
    raise AssertionError("no worker took over")
