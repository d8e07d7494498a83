"""Keeps a Pass in force for the layers that `torch.utils.checkpoint` runs again in the backward pass.

A network may have imported `checkpoint` under any name, so what that calls is replaced while it runs.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch.utils.checkpoint as checkpointing

from dist_msml.models.layers import Pass, Scope

_HOOK, _REENTRANT = checkpointing._checkpoint_hook, checkpointing.CheckpointFunction


@contextmanager
def in_force(scope: Scope, how: Pass, images: int) -> Iterator[None]:
    def hook(frame: Any) -> AbstractContextManager[Any]:
        if not how.recompute:
            return nullcontext()
        # The running statistics have moved once already.
        frame.recompute_fn = in_force(scope, replace(how, momentum=0.0), images)(frame.recompute_fn)
        return _HOOK(frame)

    before = scope.current, scope.images
    scope.current, scope.images = how, images
    vars(checkpointing).update(
        _checkpoint_hook=hook, CheckpointFunction=SimpleNamespace(apply=_not_reentrant)
    )
    try:
        yield
    finally:
        vars(checkpointing).update(_checkpoint_hook=_HOOK, CheckpointFunction=_REENTRANT)
        scope.current, scope.images = before


def _not_reentrant(function: Any, preserve: bool, *inputs: Any) -> Any:
    """The reentrant kind gives no gradient to layers whose input needs none, and allows no inner gradient."""
    return checkpointing.checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=preserve)
