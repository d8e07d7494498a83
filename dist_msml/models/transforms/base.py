"""One step between a backbone's features and a head."""

from typing import Any, ClassVar

from torch import Tensor, nn


class FeatureTransform(nn.Module):
    """Maps features [..., d] to [..., d], each image's by itself."""

    #: Its key under `method.`, and that key's type and default. A false value switches it off.
    key: ClassVar[str]
    setting: ClassVar[tuple[Any, Any]]
    #: What the key does, for the reference.
    summary: ClassVar[str]
    #: Whether it has `fit`.
    fitted: ClassVar[bool] = False

    def __init__(self, features: int, value: Any) -> None:
        super().__init__()

    def fit(self, features: Tensor, counts: list[int]) -> None:
        """Measure what it needs on features [sum(counts), d] of the base classes, class by class."""
