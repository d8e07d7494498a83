"""Meta-gradients against finite differences, against `higher`, and against the head loop."""

import higher
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from dist_msml.models.transforms.power import signed_power
from tests.methods.cases import (
    META_TRAINED,
    NORMS,
    WAYS,
    batched,
    gradients_of,
    make,
    meta_gradients,
    meta_loss,
    sample,
    training_loss,
)


def query_loss(method, tasks, answers):
    return meta_loss(method, batched(method, tasks), answers)


def check_finite_differences(method, tasks, answers, loss=query_loss):
    """Along a random direction in each parameter; returns the names of those with a gradient."""
    gradients = gradients_of(method, loss(method, tasks, answers))
    generator, step = torch.Generator().manual_seed(0), 1e-7
    for name, parameter in method.named_parameters():
        if not parameter.requires_grad:
            continue
        start, losses = parameter.detach().clone(), []
        direction = (
            F.normalize(torch.randn(start.numel(), generator=generator), dim=0).view(start.shape).double()
        )
        with torch.no_grad():
            for sign in (1, -1):
                parameter.copy_(start + sign * step * direction)
                losses.append(loss(method, tasks, answers))
            parameter.copy_(start)
        found = float((gradients.get(name, 0.0) * direction).sum())
        assert found == pytest.approx(float(losses[0] - losses[1]) / (2 * step), rel=1e-5, abs=1e-7), name
    return {name for name, gradient in gradients.items() if gradient.abs().max() > 1e-6}


@pytest.mark.parametrize(
    ("norm", "backbone", "options"),
    [
        ("batch", "conv4", {"prior_weight": "learned"}),
        ("support", "conv4", {"prior_weight": "1-alpha", "steps": 2, "step_schedule": "cosine"}),
        ("frozen", "conv4", {"prior_weight": 0.8, "geometry": "stiefel", "retract": True}),
        ("support", "foreign", {"prior_weight": "learned", "steps": 2}),
    ],
)
def test_metasgd_matches_finite_differences(norm, backbone, options):
    method = make("metasgd", norm, backbone, {"model.dropout": 0.2}, **options)
    moved = check_finite_differences(method, *sample())
    assert moved >= {"weight", "bias", "step_sizes.backbone", "step_sizes.head", "step_sizes.bias"}
    assert ("prior_weight" in moved) == (options["prior_weight"] == "learned")


@pytest.mark.parametrize("trained", ["all", "subset", "none"])
def test_both_papers_together_match_finite_differences(trained):
    method = make("combined", values={"train.backbone": trained})
    moved = check_finite_differences(method, *sample())
    assert moved >= {
        "prior_weight",
        "feature_transforms.feature_length.log_length",
        "step_sizes.backbone",
        "step_sizes.head",
    }
    assert ("backbone.net.blocks.1.weight" in moved) == (trained == "all")


@pytest.mark.parametrize("name", [name for name in META_TRAINED if name != "reptile"])
def test_a_methods_own_loss_matches_finite_differences(name):
    method = make(name, values={"model.dropout": 0.2})
    moved = check_finite_differences(method, *sample(1), training_loss)
    own = {key for key, _ in method.named_parameters() if not key.startswith("backbone.")}
    assert moved >= own | {"backbone.net.blocks.0.weight"}


@pytest.mark.parametrize("name", ["msml", "anil"])
def test_head_loop_learns_step_sizes_and_prior_weight(name):
    method = make(name, learn_step_size=True, prior_weight="learned")
    assert check_finite_differences(method, *sample()) >= {"log_step_sizes", "prior_weight"}
    assert method.log_step_sizes.grad.abs().min() > 0


@pytest.mark.parametrize("name", ["msml", "metasgd"])
def test_the_features_power_is_learned(name):
    assert "feature_transforms.feature_power.log_power" in check_finite_differences(
        make(name, feature_power=0.6), *sample()
    )


def test_the_power_keeps_signs_and_has_a_finite_gradient_at_zero():
    features = torch.tensor([[-4.0, 0.0, 9.0], [0.0, 0.0, 0.0]], requires_grad=True)
    power = torch.tensor(0.5, requires_grad=True)
    result = signed_power(features, power)
    assert_close(result, torch.tensor([[-2.0, 0.0, 3.0], [0.0, 0.0, 0.0]]), rtol=0.01, atol=0)
    assert all(part.isfinite().all() for part in torch.autograd.grad(result.sum(), [features, power]))
    assert torch.equal(signed_power(features, torch.tensor(1.0)), features)


@pytest.mark.parametrize("backbone", ["conv4", "foreign"])
def test_mirror_images_stay_with_their_tasks_weights(backbone):
    method, (tasks, _) = make("metasgd", "frozen", backbone, {"model.mirror": True}), sample()
    assert_close(batched(method, tasks), method(tasks, list(method.stages)))


def test_protonet_matches_finite_differences():
    assert "log_sharpness" in check_finite_differences(make("protonet"), *sample())


def plain_network(method):
    """The same network of PyTorch's layers, and which of its parameters stands for which of ours."""
    net, layers, names = method.backbone.net, [], {}
    for index, block in enumerate(net.blocks):
        conv, norm = nn.Conv2d(*block.weight.shape[1::-1], 3, padding=1), nn.BatchNorm2d(len(block.weight))
        norm.double().load_state_dict(block.norm.state_dict(), strict=False)
        layers += [conv, norm, nn.ReLU(), nn.MaxPool2d(2)]
        names |= {f"backbone.net.blocks.{index}.": conv, f"backbone.net.blocks.{index}.norm.": norm}
    names |= {"backbone.net.hidden.": nn.Linear(*net.hidden.weight.shape[::-1]), "": nn.Linear(8, WAYS)}
    plain = nn.Sequential(*layers, nn.Flatten(), names["backbone.net.hidden."], nn.ReLU(), names[""]).double()
    twins = {prefix + key: p for prefix, layer in names.items() for key, p in layer.named_parameters()}
    for name, twin in twins.items():
        twin.data.copy_(method.weight.T if name == "weight" else method.get_parameter(name))
    return plain.train(method.backbone.norm == "batch"), twins


@pytest.mark.parametrize("norm", ["batch", "frozen"])
@pytest.mark.parametrize("name", ["metasgd", "maml", "fomaml"])
def test_matches_higher(name, norm):
    method, (tasks, answers) = make(name, norm), sample()
    plain, twins = plain_network(method)
    sizes = {key: torch.tensor(0.05).double() for key in twins}
    if name == "metasgd":
        by_name = method.network.unflatten(method.step_sizes["backbone"])
        sizes |= {f"backbone.{key}": size for key, size in by_name.items()}
        sizes |= {"weight": method.step_sizes["head"].T, "bias": method.step_sizes["bias"][0]}

    def scale(gradients):
        scaled = zip(sizes.values(), gradients, strict=True)
        return [size * (gradient.detach() if name == "fomaml" else gradient) for size, gradient in scaled]

    logits, descent = [], torch.optim.SGD(plain.parameters(), lr=1.0)
    for support, labels, query in zip(tasks.support, tasks.labels, tasks.query, strict=True):
        with higher.innerloop_ctx(plain, descent, copy_initial_weights=False) as (net, optimizer):
            for _ in range(method.settings.steps):
                optimizer.step(F.cross_entropy(net(support), labels), grad_callback=scale)
            logits.append(net(query))
    theirs, ours = torch.stack(logits)[None], method(tasks, list(method.stages))
    assert_close(ours, theirs, rtol=0, atol=1e-9)
    expected = meta_gradients(method, theirs, answers)
    expected |= {key: twin.grad.T if key == "weight" else twin.grad for key, twin in twins.items()}
    found = meta_gradients(method, ours, answers)
    for key, gradient in expected.items():
        assert_close(found.get(key, torch.zeros_like(gradient)), gradient, rtol=0, atol=1e-9)


@pytest.mark.parametrize("second_order", [True, False])
@pytest.mark.parametrize("head", [{"head_start": "learned", "retract": True}, {"geometry": "euclidean"}, {}])
def test_with_the_backbone_held_still_it_is_the_head_loop(head, second_order):
    options = {"steps": 3, "stages": [1, 3], "step_schedule": "cosine", "prior_weight": 1.0, **head}
    whole = make("combined", second_order=second_order, learn_step_size=False, **options)
    head_only = make("msml", second_order=second_order, feature_length=3.0, **options)
    head_only.load_state_dict(whole.state_dict(), strict=False)
    whole.step_sizes["backbone"].zero_()
    tasks, answers = sample()
    found, expected = whole(tasks, [1, 3]), head_only(tasks, [1, 3])
    # The head loop stores its step sizes as float32 logarithms.
    assert_close(found, expected, rtol=1e-5, atol=1e-6)
    found, expected = meta_gradients(whole, found, answers), meta_gradients(head_only, expected, answers)
    assert_close(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("prior_weight", [0.8, "1-alpha"])
def test_prior_weight_follows_the_equation(prior_weight, norm):
    tasks, _ = sample()
    plain, weighted = make("metasgd", norm), make("metasgd", norm, prior_weight=prior_weight)
    starts, sizes = (plain.network.flatten(), plain.weight, plain.bias), plain.step_sizes
    before, after = next(plain.adapt(tasks, 1)), next(weighted.adapt(tasks, 1))
    for name, start in zip(before._fields, starts, strict=True):
        lost = sizes[name] if prior_weight == "1-alpha" else 0.2
        assert_close(getattr(after, name), getattr(before, name) - lost * start)
