"""From the pool's uint8 rows to a backbone's input, a whole batch at a time."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_msml.data.pool import to_device
from dist_msml.settings import AugmentSettings, DataSettings
from msml_kernels.backends import no_autocast

DRAWS = 10  # uniforms for an image: six for geometry, three for colour, one for its dropout key
ROTATIONS = 4
PLAIN = AugmentSettings()


def rotate(images: Tensor, rotations: np.ndarray) -> Tensor:
    """images [..., side, side, channels], each rotated by 90 degrees times its `rotations` [...]"""
    if not rotations.any():
        return images
    every = torch.stack([images.flatten(0, -4).rot90(k, (1, 2)) for k in range(ROTATIONS)], 1).flatten(0, 1)
    places = ROTATIONS * np.arange(rotations.size) + rotations.ravel()
    return every.index_select(0, to_device(places, images.device)).view(images.shape)


def dropout_keys(noise: Tensor) -> Tensor:
    """noise [..., DRAWS] -> keys [...]"""
    return noise[..., -1].long()


class Transform:
    """Crops, augments and normalises. Without augmentation it takes the centre, as for a test.

    With `side`, a training image shows the same crop in so many pixels, instead of `data.size`.
    """

    def __init__(
        self,
        data: DataSettings,
        device: torch.device,
        augment: AugmentSettings = PLAIN,
        side: int | None = None,
    ) -> None:
        assert data.size and data.resize and data.mean and data.std
        self.size, self.resize, self.augment, self.device = data.size, data.resize, augment, device
        self.side = side or data.size
        mean, std = (torch.tensor(values, device=device).view(-1, 1, 1) for values in (data.mean, data.std))
        self.scale, self.offset = 1 / (255 * std), -mean / std

    def noise(self, draws: np.ndarray) -> Tensor:
        """uniforms [..., DRAWS] -> on the device, each image's affine map, colour factors and dropout key."""
        colour, key = 1 + self.augment.colour * (2 * draws[..., 6:9] - 1), draws[..., 9:] * 2**31
        return to_device(np.concatenate([self._affine(draws[..., :6]), colour, key], -1), self.device)

    def __call__(self, images: Tensor, noise: Tensor | None = None) -> Tensor:
        """images [..., resize, resize, channels], noise [..., DRAWS] -> [..., channels, size, size]"""
        batch = images.flatten(0, -4).permute(0, 3, 1, 2)
        if noise is None or (self.augment == PLAIN and self.side == self.size):
            edge = round((self.resize - self.size) / 2)  # as timm and torchvision crop
            batch = batch[..., edge : edge + self.size, edge : edge + self.size].float()
        else:
            noise = noise.reshape(-1, DRAWS).float()
            with no_autocast(self.device):  # a bf16 grid would be off by half a pixel
                batch = self._recolour(self._warp(batch.float(), noise[:, :6]), noise[:, 6:9])
        batch = torch.addcmul(self.offset, batch, self.scale)
        # `contiguous` leaves a one-channel batch as it is, and convolutions would then run channels first.
        batch = torch.empty_like(batch, memory_format=torch.channels_last).copy_(batch)
        return batch if images.dim() == 4 else batch.unflatten(0, images.shape[:-3])

    def _affine(self, draws: np.ndarray) -> np.ndarray:
        area, aspect, across, down, flip, tilt = np.moveaxis(draws, -1, 0)
        augment = self.augment
        if augment.area is None:
            width = height = np.full_like(area, self.size / self.resize)
        else:
            side = np.sqrt(augment.area + (1 - augment.area) * area)
            stretch = (4 / 3) ** (aspect - 0.5)
            width, height = np.minimum(side * stretch, 1), np.minimum(side / stretch, 1)
        # Coordinates run from -1 to 1: a crop moves freely inside the image, and by `shift` beyond it.
        moves = augment != PLAIN
        x = moves * (2 * across - 1) * (1 - width + 2 * augment.shift)
        y = moves * (2 * down - 1) * (1 - height + 2 * augment.shift)
        width = np.where(augment.flip & (flip < 0.5), -width, width)
        angle = np.radians(augment.rotate) * (2 * tilt - 1)
        cos, sin = np.cos(angle), np.sin(angle)
        return np.stack([width * cos, -height * sin, x, width * sin, height * cos, y], -1)

    def _warp(self, batch: Tensor, affine: Tensor) -> Tensor:
        shape = [len(batch), batch.shape[1], self.side, self.side]
        grid = F.affine_grid(affine.reshape(-1, 2, 3), shape, align_corners=False)
        return F.grid_sample(batch, grid, padding_mode="border", align_corners=False)

    def _recolour(self, batch: Tensor, factors: Tensor) -> Tensor:
        if not self.augment.colour:
            return batch
        brightness, contrast, saturation = factors.T[..., None, None, None]
        grey = batch.mean(1, keepdim=True)
        batch = torch.lerp(grey.mean((2, 3), keepdim=True), torch.lerp(grey, batch, saturation), contrast)
        return batch.mul_(brightness).clamp_(0, 255)
