"""What a method is given: a batch of few-shot tasks, without the answers."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Tasks:
    """Tasks of s support and q query images each.

    images  [tasks, s + q, channels, height, width], normalised, support first, channels last in memory
    labels  [tasks, s], the support images' classes, in 0..ways-1
    keys    [tasks, s + q], an integer for each image that picks its dropout masks; None turns dropout off
    """

    images: Tensor
    labels: Tensor
    ways: int
    keys: Tensor | None = None

    def __len__(self) -> int:
        return self.images.shape[0]

    def one_by_one(self) -> list["Tasks"]:
        keys = [None] * len(self) if self.keys is None else self.keys.split(1)
        parts = zip(self.images.split(1), self.labels.split(1), keys, strict=True)
        return [Tasks(images, labels, self.ways, own) for images, labels, own in parts]

    @property
    def support_size(self) -> int:
        return self.labels.shape[1]

    @property
    def support(self) -> Tensor:
        return self.images[:, : self.support_size]

    @property
    def query(self) -> Tensor:
        return self.images[:, self.support_size :]
