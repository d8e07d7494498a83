import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image

from dist_msml.core.errors import UserError
from dist_msml.data.blobs import Blob
from dist_msml.data.images import store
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


def read(images):
    return np.stack([pixels for _, pixels in read_pictures(as_list(images), DATA, pytest.fail)])


def test_tensors_as_torchvision_makes_them():
    first = torch.from_numpy(PIXELS).permute(2, 0, 1)
    scaled = first / 255
    opaque = torch.cat([first, torch.full_like(first[:1], 255)])
    for one in (first, first.long(), first.float(), scaled.half(), scaled.clone().requires_grad_(), opaque):
        assert np.array_equal(read(one), [PIXELS])
        assert np.array_equal(read(torch.stack([one] * 3)), [PIXELS] * 3)
        assert np.array_equal(read([one, one[None]]), [PIXELS] * 2)
    assert np.abs(read(scaled.bfloat16()).astype(int) - PIXELS).max() <= 1
    assert np.array_equal(read(first[:1]), [PIXELS[..., [0, 0, 0]]])
    assert len(read(first[[0, 1, 2, 0, 1]])) == 5


def test_an_array_with_two_readings_is_refused_and_both_cures_work():
    array = PIXELS.transpose(2, 0, 1)
    with pytest.raises(UserError, match=r"Pass \[array\] .* list\(array\)"):
        as_list(array)
    assert np.array_equal(read([array]), [PIXELS])
    assert np.array_equal(read(list(array))[..., 0], array)


def test_deep_images_agree_as_files_pil_images_and_arrays(tmp_path):
    deep = np.rint(PIXELS * (4095 / 255)).astype(np.uint16)
    path = tmp_path / "deep.png"
    path.write_bytes(imagecodecs.png_encode(deep))
    stored = np.asarray(store(path.read_bytes(), "as prepared", 512).image)
    assert stored.max() == 202
    with Image.open(path) as opened:
        forms = [path, opened, deep, deep.astype(np.int32), deep.astype(np.int64)]
        assert np.array_equal(read(forms), [stored] * 5)
    grey = Image.fromarray(deep[..., 0])
    grey.save(path)
    assert np.array_equal(read(grey), read(path))


def test_a_normalised_image_is_refused():
    faults = []
    assert not list(read_pictures([(PIXELS / 255 - 0.45) / 0.27], DATA, faults.append))
    assert "without normalising" in faults[0]
