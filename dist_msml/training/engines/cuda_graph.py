"""A step's kernels, recorded once and then launched all together on each step's inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from warnings import catch_warnings

import torch
from torch import Tensor

from dist_msml.training.engines.base import MicroBatch, PureMicroBatch

Step = Callable[[Sequence[MicroBatch]], Tensor]


class StepGraph:
    """Runs `step` once and then records it. Raises RuntimeError if it cannot be recorded."""

    def __init__(self, step: Step, micro_batches: Sequence[MicroBatch]) -> None:
        self.micro_batches = [
            PureMicroBatch(
                micro_batch.func, *(tensor.clone() for tensor in micro_batch.args), **micro_batch.keywords
            )
            for micro_batch in _pure(micro_batches)
        ]
        self.replay, self.metrics = record(lambda: step(self.micro_batches))

    def __call__(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        for own, micro_batch in zip(self.micro_batches, _pure(micro_batches), strict=True):
            for target, tensor in zip(own.args, micro_batch.args, strict=True):
                assert target.shape == tensor.shape
                target.copy_(tensor)
        self.replay()
        return self.metrics.clone()


def _pure(micro_batches: Sequence[MicroBatch]) -> Iterator[PureMicroBatch]:
    for micro_batch in micro_batches:
        if not isinstance(micro_batch, PureMicroBatch):
            raise RuntimeError("its tasks are recomputed in micro-batches")
        yield micro_batch


def record[T](work: Callable[[], T]) -> tuple[Callable[[], None], T]:
    """What replays `work`, and the result that each replay writes over. `work` must have run before."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream):
            # Libraries set up for each stream. And a wait found now is harmless, unlike one in the recording.
            with _never_waiting():
                work()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                return graph.replay, work()
    finally:
        torch.cuda.synchronize()


@contextmanager
def _never_waiting() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with catch_warnings(action="ignore"):  # that the mode is a prototype, and that nothing is captured yet
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
