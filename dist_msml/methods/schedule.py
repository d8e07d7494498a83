"""How the inner step size falls over an inner loop."""

import math

from dist_msml.settings import MethodSettings


def step_factors(settings: MethodSettings) -> list[float]:
    """For each inner step, its size over the first one's: the paper's `exponential`, its code's `cosine`."""
    steps = settings.steps
    if settings.step_schedule == "exponential":
        return [0.99**t for t in range(steps)]
    if settings.step_schedule == "cosine":
        return [math.cos(0.4 * math.pi * t / steps) for t in range(steps)]
    return [1.0] * steps
