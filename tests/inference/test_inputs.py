import numpy as np
from PIL import Image

from dist_msml.data.blobs import Blob
from dist_msml.inference.inputs import as_list, read_pictures
from dist_msml.settings import DataSettings

DATA = DataSettings(size=16, resize=16, interpolation="bilinear", channels=3)
PIXELS = np.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=np.uint8)


def test_a_blob_is_one_picture_and_is_named_when_unreadable(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    content = (tmp_path / "a.png").read_bytes()
    (tmp_path / "spool").write_bytes(b"before" + content + b"after")
    sound = Blob("photos.zip/a.png", str(tmp_path / "spool"), 6, len(content))
    faults = []
    [(place, pixels)] = read_pictures([sound._replace(offset=0), *as_list(sound)], DATA, faults.append)
    assert place == 1
    assert np.array_equal(pixels, PIXELS)
    assert faults == ["photos.zip/a.png is not an image in a format that can be read"]
