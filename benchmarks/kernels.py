"""Times the kernels against plain PyTorch, after checking every rival's result against float64.

python -m benchmarks.kernels [head] [evaluate] [sizes] [geometry] [--device DEVICE] [--json FILE]
"""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import Row, Work, compare, run_suites, sized
from dist_msml.training.engines.cuda_graph import record
from msml_kernels import adapt_head, head_backend, polar, stiefel_project
from msml_kernels.selfcheck import Inputs, random_tasks, relative_error

STAGES = sized((21, 51, 100), (1, 2, 3))
LEARNED = ("support", "query", "weight", "bias")
TOLERANCE = 1e-3
Head = Callable[..., Tensor]


def plain_step(
    support: Tensor,
    targets: Tensor,
    weight: Tensor,
    bias: Tensor,
    step_size: Tensor | float,
    first_order: bool = False,
) -> tuple[Tensor, Tensor]:
    error = ((support @ weight + bias).softmax(-1) - targets) / support.shape[-2]
    error = error.detach() if first_order else error
    grad = support.mT @ error
    return weight - step_size * (grad - weight @ (grad.mT @ weight)), bias - step_size * error.sum(-2, True)


def plain_batched(
    support: Tensor,
    labels: Tensor,
    query: Tensor,
    weight: Tensor,
    bias: Tensor,
    step_sizes: Tensor,
    stages: tuple[int, ...],
    step: Callable[..., tuple[Tensor, Tensor]] = plain_step,
) -> Tensor:
    """The loop as one would write it, with the gradient in closed form. Takes a batch of tasks, or one."""
    targets = F.one_hot(labels, weight.shape[-1]).to(support.dtype)
    weight, bias = weight.expand(*support.shape[:-2], -1, -1), bias.expand(*support.shape[:-2], 1, -1)
    logits = []
    for count, step_size in enumerate(step_sizes, start=1):
        weight, bias = step(support, targets, weight, bias, step_size)
        if count in stages:
            logits.append(query @ weight + bias)
    return torch.stack(logits)


def plain_by_task(support: Tensor, labels: Tensor, query: Tensor, **rest: Tensor) -> Tensor:
    tasks = zip(support, labels, query, strict=True)
    return torch.stack([plain_batched(*task, **rest) for task in tasks], 1)  # type: ignore[arg-type]


def graphed(run: Work) -> Work:
    """`run`, captured as a CUDA graph."""
    run()
    replay, result = record(run)
    return lambda: (replay(), result)[1]  # type: ignore[func-returns-value]


def checked(work: str, rivals: dict[str, Work], exact: Work) -> dict[str, Work]:
    """The rivals, once each has returned the same tensors as `exact`."""
    expected = exact()
    for name, run in rivals.items():
        error = max(map(relative_error, run(), expected))  # type: ignore[call-overload]
        if error > TOLERANCE:
            raise SystemExit(f"{work}: {name} differs from the float64 reference by {error:.1e}")
    return rivals


def training(head: Head, inputs: Inputs) -> tuple[Tensor, ...]:
    """The logits, and the meta-loss's gradients."""
    leaves = {name: inputs[name].detach().requires_grad_() for name in LEARNED}
    logits = head(**inputs | leaves, stages=STAGES)
    labels = torch.arange(logits.shape[:3].numel(), device=logits.device) % logits.shape[3]
    loss = F.cross_entropy(logits.flatten(0, 2), labels)
    return logits.detach(), *torch.autograd.grad(loss, list(leaves.values()))


@torch.no_grad()
def testing(head: Head, inputs: Inputs) -> tuple[Tensor]:
    return (head(**inputs, stages=STAGES[-1:]),)


def time_head(
    use: Callable,
    device: torch.device,
    tasks: int,
    ways: int,
    shots: int,
    d: int = 640,
    *,
    every_rival: bool = False,
) -> list[Row]:
    tasks = sized(tasks, min(tasks, 2))
    work = f"adapt_head, {use.__name__}, {tasks:,} x {ways}-way {shots}-shot, d={d}"
    made = random_tasks(tasks, ways, ways * shots, queries=15 * ways, features=d, steps=STAGES[-1])
    inputs = {name: tensor.to(device) for name, tensor in made.items() if name != "prior_weight"}
    backend = head_backend(device, ways=ways, support=ways * shots)
    heads: dict[str, Head] = {
        name: functools.partial(adapt_head, backend=name) for name in (backend, "torch")
    }
    heads["plain, batched"] = plain_batched
    if every_rival:
        heads["plain, task by task"] = plain_by_task
    rivals: dict[str, Work] = {name: functools.partial(use, head, inputs) for name, head in heads.items()}
    if every_rival and device.type == "cuda":
        torch.compiler.reset()
        # One compiled step, a hundred times over: the unrolled loop would take minutes to compile.
        compiled = functools.partial(plain_batched, step=torch.compile(plain_step, dynamic=False))
        rivals["plain, compiled, CUDA graph"] = graphed(functools.partial(use, compiled, inputs))
        rivals[f"{backend}, CUDA graph"] = graphed(rivals[backend])

    def exact() -> tuple[Tensor, ...]:
        doubled = {name: t.double() if t.is_floating_point() else t for name, t in inputs.items()}
        return use(functools.partial(adapt_head, backend="reference"), doubled)

    return compare(work, checked(work, rivals, exact), device, rounds=3, warmup=0)


def head(device: torch.device) -> Iterator[Row]:
    """Forward and backward, 100 steps."""
    for ways, shots in [(5, 1), (5, 5), (20, 1), (20, 5)][: sized(None, 1)]:
        yield from time_head(training, device, 32, ways, shots, every_rival=ways == 5)


def evaluate(device: torch.device) -> Iterator[Row]:
    """Forward only, on many tasks."""
    for tasks, ways, shots in (1000, 5, 1), (500, 5, 5), (100, 20, 1):
        yield from time_head(testing, device, tasks, ways, shots)


def sizes(device: torch.device) -> Iterator[Row]:
    """The corners of 2 to 100 ways, 1 to 50 shots and 64 to 2,048 features."""
    for size in (
        (1, 5, 1, 640),
        (32, 2, 1, 64),
        (32, 2, 50, 64),
        (32, 5, 1, 64),
        (8, 5, 1, 2048),
        (8, 5, 50, 64),
        (8, 5, 50, 2048),
        (8, 20, 5, 64),
        (2, 20, 50, 640),
        (2, 100, 1, 2048),
        (2, 100, 5, 640),
        (1, 100, 50, 128),
    ):
        yield from time_head(training, device, *size)


def plain_project(weight: Tensor, grad: Tensor) -> Tensor:
    return grad - weight @ (grad.mT @ weight)


def polar_by_svd(matrix: Tensor) -> Tensor:
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    return left @ right


def forward(operation: Callable[..., Tensor], *tensors: Tensor) -> tuple[Tensor]:
    return (operation(*tensors),)


def both_ways(operation: Callable[..., Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    value = operation(*leaves)
    return value.detach(), *torch.autograd.grad(value, leaves, tensors[-1].flip(-1))


def geometry(device: torch.device) -> Iterator[Row]:
    """`stiefel_project` and `polar`."""
    generator = torch.Generator().manual_seed(0)
    for shape in [(640, 5), (640, 20), (32, 640, 5), (32, 640, 20)][: sized(None, 1)]:
        weight, grad = torch.randn(2, *shape, generator=generator).to(device)
        for ours, plain, tensors in (
            (stiefel_project, plain_project, (polar(weight), grad)),
            (polar, polar_by_svd, (weight,)),
        ):
            for use in forward, both_ways:
                work = f"{ours.__name__}, {use.__name__.replace('_', ' ')}, {list(shape)}"
                rivals: dict[str, Work] = {
                    "ours": functools.partial(use, ours, *tensors),
                    "plain": functools.partial(use, plain, *tensors),
                }
                exact = functools.partial(use, plain, *(tensor.double() for tensor in tensors))
                yield from compare(work, checked(work, rivals, exact), device, rounds=11)


SUITES = {suite.__name__: suite for suite in (head, evaluate, sizes, geometry)}

if __name__ == "__main__":
    run_suites(SUITES, __doc__)
