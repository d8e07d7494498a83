"""Faults that other meta-learning tools have had, checked for every method."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from dist_msml.methods import Tasks
from tests.methods.cases import (
    BACKBONES,
    META_TRAINED,
    METHODS,
    NORMS,
    batched,
    gradients_of,
    make,
    meta_gradients,
    sample,
    training_loss,
)
from tests.support import peak_bytes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DROPOUT = {"model.dropout": 0.25}
CASES = [(name, "conv4") for name in METHODS] + [
    ("combined", "wrn"),
    ("combined", "foreign"),
    ("msml", "foreign"),
    ("reptile", "foreign"),
]


def flat(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients.values()])


@pytest.mark.parametrize("name", ["msml", "anil", "metasgd", "maml", "combined"])
def test_second_order_differs_from_first_order(name):
    tasks, answers = sample()
    methods = [make(name, second_order=order) for order in (True, False)]
    logits = [batched(method, tasks) for method in methods]
    assert_close(*logits)
    second, first = (meta_gradients(m, out, answers) for m, out in zip(methods, logits, strict=True))
    assert first.keys() == second.keys()
    key = "backbone.net.blocks.0.weight"
    assert first[key].norm() > 0
    assert (second[key] - first[key]).norm() > 0.01 * second[key].norm()


@pytest.mark.parametrize("second_order", [True, False])
@pytest.mark.parametrize("name", ["metasgd", "combined"])
def test_step_sizes_get_gradients_and_move(name, second_order):
    method = make(name, second_order=second_order)
    tasks, answers = sample(count=4)
    meta_gradients(method, batched(method, tasks), answers)
    before = {key: size.clone() for key, size in method.step_sizes.items()}
    torch.optim.Adam(method.parameters()).step()
    moves = method.network.unflatten(method.step_sizes["backbone"] - before["backbone"])
    assert all(move.abs().max() > 5e-4 for move in moves.values())
    assert (method.step_sizes["head"] - before["head"]).abs().max() > 5e-4
    assert method.step_sizes["backbone"].grad.count_nonzero() > 0.6 * before["backbone"].numel()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("name", "backbone"), CASES)
def test_batched_equals_looped(name, backbone, norm):
    method = make(name, norm, backbone, DROPOUT).to(DEVICE)
    tasks, answers = sample(queries=1, device=DEVICE)
    alone = [
        Tasks(tasks.images[[i]], tasks.labels[[i]], tasks.ways, tasks.keys[[i]]) for i in range(len(tasks))
    ]
    looped, together = torch.cat([batched(method, task) for task in alone], 1), batched(method, tasks)
    assert_close(together, looped)
    if name != "reptile":  # its gradient does not come through the logits
        assert_close(meta_gradients(method, together, answers), meta_gradients(method, looped, answers))
    with torch.no_grad():
        assert_close(method(tasks, list(method.stages)), looped)


@pytest.mark.parametrize("name", ["metasgd", "reptile"])
def test_a_cpu_batches_small_tasks_and_takes_large_ones_one_by_one_with_the_same_result(name, monkeypatch):
    method, (tasks, answers) = make(name, values=DROPOUT), sample()
    assert len(method.network.groups(tasks)) == 1
    together = training_loss(method, tasks, answers)
    monkeypatch.setattr("dist_msml.models.adaptable.SMALL_TASK_BYTES", 0)
    assert len(method.network.groups(tasks)) == len(tasks) > 1
    looped = training_loss(method, tasks, answers)
    assert_close(together, looped)
    assert_close(gradients_of(method, together), gradients_of(method, looped))


@pytest.mark.parametrize("name", META_TRAINED)
def test_a_methods_own_loss_is_the_mean_over_its_tasks(name, monkeypatch):
    method, (tasks, answers) = make(name, values=DROPOUT), sample()
    looped = (
        sum(training_loss(method, *pair) for pair in zip(tasks.one_by_one(), answers.split(1), strict=True))
        / 2
    )
    monkeypatch.setattr(Tasks, "one_by_one", lambda self: [self])  # as on a GPU
    together = training_loss(method, tasks, answers)
    assert_close(together, looped)
    assert_close(gradients_of(method, together), gradients_of(method, looped))


@pytest.mark.parametrize("ways", [3, 4])
@pytest.mark.parametrize("name", META_TRAINED)
@torch.no_grad()
def test_adapting_once_gives_the_same_logits(name, ways):
    method, (tasks, _) = make(name, "frozen"), sample(ways=ways)
    support, query = (tasks.support, tasks.query) if name == "reptile" else method.backbone.embed(tasks)
    assert method.independent_queries
    assert_close(method.adapt_to_support(support, tasks.labels, ways)(query), batched(method, tasks)[0])


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("name", "backbone"), CASES)
@torch.no_grad()
def test_nothing_leaks_between_queries_or_tasks(name, backbone, norm):
    method, (tasks, _) = make(name, norm, backbone), sample(queries=1)
    images = tasks.images.clone()
    images[0, -1] += 1
    changed = (batched(method, replace(tasks, images=images)) - batched(method, tasks))[-1].abs().amax(
        -1
    ) > 1e-12
    assert changed[0, -1] and not changed[1].any()
    assert changed[0, :-1].any() == (norm == "batch") == method.backbone.transductive


@pytest.mark.parametrize("name", METHODS)
def test_dropout_follows_the_keys(name):
    method, (tasks, _) = make(name, values=DROPOUT), sample()
    assert_close(batched(method, tasks), batched(method, tasks))
    assert not torch.allclose(batched(method, tasks), batched(method, replace(tasks, keys=tasks.keys + 1)))
    assert_close(batched(method, replace(tasks, keys=None)), batched(make(name), tasks))


@pytest.mark.parametrize(
    ("name", "backbone", "norm"),
    [(name, "conv4", "support") for name in METHODS]
    + [("metasgd", backbone, norm) for backbone in ("conv4", "foreign") for norm in ("frozen", "batch")]
    + [("combined", "foreign", "support")],
)
def test_bf16_tracks_float32(name, backbone, norm):
    # With few features the class means are nearly dependent, and any rounding turns their polar factor.
    wide = {"model.options.hidden": 32} if backbone == "conv4" else {}
    small = {"step_size": min(0.01, METHODS[name].get("step_size", 1))} if "steps" in METHODS[name] else {}
    method = make(name, norm, backbone, wide, torch.float32, **small).to(DEVICE)
    tasks, answers = sample(dtype=torch.float32, shots=4, device=DEVICE)
    exact = batched(method, tasks)
    with torch.autocast(DEVICE, torch.bfloat16):
        rounded = batched(method, tasks)
    assert rounded.dtype == torch.float32
    assert 0 < (rounded - exact).norm() < 0.1 * exact.norm()
    if name in META_TRAINED:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = training_loss(method, tasks, answers)
        gradients = [flat(gradients_of(method, one)) for one in (training_loss(method, tasks, answers), loss)]
    else:
        gradients = [flat(meta_gradients(method, logits, answers)) for logits in (exact, rounded)]
    assert torch.cosine_similarity(*gradients, dim=0) > 0.9


@pytest.mark.parametrize("name", METHODS)
def test_inner_gradients_stay_away_from_parameters(name):
    method, (tasks, answers), calls = make(name), sample(), []
    for key, parameter in method.named_parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda _, key=key: calls.append(key))
    before = {key: value.clone() for key, value in method.state_dict().items()}
    random_state = torch.get_rng_state()
    with torch.no_grad():
        assert not method(tasks, list(method.stages)).requires_grad
        assert all(isinstance(value, float) for value in method.diagnostics(tasks).values())
    loss = training_loss(method, tasks, answers)
    assert not calls and all(parameter.grad is None for parameter in method.parameters())
    assert_close(method.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    loss.backward()
    assert len(calls) == len(set(calls)) > 0


@pytest.mark.parametrize("name", ["msml", "anil", "metasgd", "fomaml", "combined", "reptile"])
@torch.no_grad()
def test_evaluation_memory_is_flat_in_steps(name):
    one_stage = {"stages": None} if "stages" in METHODS[name] else {}
    method, (tasks, _) = make(name, steps=12, **one_stage), sample()
    few = peak_bytes(lambda: batched(method, tasks, [3]))
    assert peak_bytes(lambda: [batched(method, tasks, [steps]).tolist() for steps in (3, 12, 3)]) < 1.02 * few


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "backbone"),
    [("combined", backbone) for backbone in BACKBONES] + [(name, "conv4") for name in META_TRAINED],
)
def test_off_the_cpu_a_step_is_one_batch_and_never_waits(name, backbone):
    """The meta device has no values, so reading one, or mixing in a CPU tensor, raises."""
    options = {"retract": True} if name == "combined" else {}
    method, counts = make(name, "support", backbone, DROPOUT, torch.float32, **options).to("meta"), []
    for count in (2, 2, 5):
        tasks, answers = sample(count, dtype=torch.float32, device="meta")
        with Operations() as operations:
            gradients_of(method, training_loss(method, tasks, answers))
        counts.append(operations.count)
    assert counts[1] == counts[2]


@pytest.mark.skipif(not torch.backends.cudnn.is_available(), reason="this PyTorch has no route to cuDNN")
@pytest.mark.parametrize("norm", NORMS)
@torch.no_grad()
def test_a_users_batch_norm_passes_through_vmap_on_cuda(norm):
    """Fake CUDA tensors take cuDNN's route, which the meta device does not."""
    method = make("metasgd", norm, "foreign", dtype=torch.float32)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for tensors in (own for layer in method.modules() for own in (layer._parameters, layer._buffers)):
            for name, value in tensors.items():
                if value is not None:
                    tensors[name] = torch.empty_strided(value.shape, value.stride(), device="cuda:0")
        images = torch.empty(2, 12, 18, 18, 1, device="cuda:0").movedim(-1, 2)
        tasks = Tasks(images, torch.zeros(2, 6, dtype=torch.long, device="cuda:0"), 3)
        weights = torch.empty(2, sum(method.network.sizes), device="cuda:0")
        assert method.network.support(weights, tasks).shape == (2, 6, 8)
