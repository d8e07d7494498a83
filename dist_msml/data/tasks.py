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

    @property
    def support_size(self) -> int:
        return self.labels.shape[1]

    @property
    def support(self) -> Tensor:
        return self.images[:, : self.support_size]

    @property
    def query(self) -> Tensor:
        return self.images[:, self.support_size :]
