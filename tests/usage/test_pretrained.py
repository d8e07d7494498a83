"""timm models and weights from files. Nothing here is downloaded."""

import shutil

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import dist_msml
from dist_msml import models
from dist_msml.core.errors import UserError
from dist_msml.data.tasks import Tasks
from dist_msml.methods import build_method, resolve
from dist_msml.models import preprocessing
from dist_msml.models.statistics import freeze_statistics
from dist_msml.runs.folder import RunFolder
from dist_msml.runs.trained import load_trained
from dist_msml.settings.recipes import load_settings
from dist_msml.settings.values import replace
from dist_msml.training.run import train
from tests.support import last_weights, tiny_run

LEVIT = {"embed_dim": [16, 16, 16], "depth": [1, 1, 1], "num_heads": [1, 1, 1], "key_dim": 8}
QUICK = ["data.path=synthetic", "train.steps=2", "train.tasks_per_step=1", "episode.queries=2", "device=cpu"]
QUICK += ["eval.episodes=3", "eval.val_episodes=2", "precision=fp32", "wandb.mode=disabled"]


def settings_for(name, *overrides):
    settings = load_settings("dinov2", [f"model.backbone={name}", "data.size=32", *QUICK, *overrides])
    return resolve(settings)


def build_backbone(settings, **options):
    return models.build_backbone(settings.model, settings.data, **options)


def saved_model(folder, name, **options):
    """A timm model with its classifier, as users save it, whose every tensor is off its first value."""
    torch.manual_seed(1)
    model = timm.create_model(name, **options).eval()
    for value in model.state_dict().values():
        if value.is_floating_point():
            value += 0.05 * torch.rand_like(value)
    save_file(model.state_dict(), folder / "weights.safetensors")
    return model, f"model.weights={folder / 'weights.safetensors'}"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_resnet", {}),
        ("test_efficientnet", {}),  # its norm layers have their activation built in
        ("test_vit", {"img_size": 64}),
        ("levit_128s", LEVIT | {"img_size": 64}),  # BatchNorm1d on tokens, and cached attention biases
    ],
)
def test_a_wrapped_model_gives_timms_features_and_keeps_tasks_apart(tmp_path, name, options):
    model, weights = saved_model(tmp_path, name, **options)
    model.reset_classifier(0)
    settings = settings_for(name, "data.size=64", weights, f"model.options={options or {'num_classes': 0}}")
    images = torch.randn(2, 7, 3, 64, 64)
    backbone = build_backbone(settings).train()
    torch.testing.assert_close(backbone(images[0]), model(images[0]), rtol=1e-4, atol=1e-4)

    reopened = build_backbone(settings, pretrained=False)
    reopened.load_state_dict(backbone.state_dict())
    assert torch.equal(reopened(images[0]), backbone(images[0]))

    backbone.double().norm = "support"
    together = backbone.embed(Tasks(images.double(), torch.arange(4).expand(2, -1), 4))[1]
    freeze_statistics(backbone, images[1, :4].double())
    torch.testing.assert_close(backbone(images[1, 4:].double()), together[1])


def test_a_strided_pointwise_stem_gives_the_same_features_and_trains(tmp_path):
    options = {"layers": [1, 1, 1, 1], "embed_dims": [48, 48, 48, 48]}
    model, weights = saved_model(tmp_path, "fastvit_t8", num_classes=0, **options)
    backbone = build_backbone(settings_for("fastvit_t8", weights, f"model.options={options}"))
    images = torch.randn(3, 3, 64, 64)
    features = backbone(images.contiguous(memory_format=torch.channels_last))
    torch.testing.assert_close(features, model(images), rtol=1e-4, atol=1e-4)
    features.sum().backward()
    assert all(p.grad.isfinite().all() for p in backbone.net.model.stem.parameters())


def test_preprocessing_is_the_models_own_unless_set():
    def filled(*overrides):
        settings = load_settings("dinov2", ["data.size=null", *overrides])
        return list(preprocessing(settings.model, settings.data).values())

    imagenet = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]
    assert filled("model.backbone=resnet18.a1_in1k") == [224, 235, "bicubic", *imagenet]
    assert filled("model.backbone=timm:resnet18.tv_in1k", "data.size=112") == [
        112,
        128,
        "bilinear",
        *imagenet,
    ]
    assert filled("data.channels=1", "data.std=[0.5]") == [518, 518, "bicubic", [0.449], [0.5]]


def test_a_file_is_adapted_to_another_size_and_to_grey(tmp_path):
    model, weights = saved_model(tmp_path, "test_vit")
    net = build_backbone(settings_for("test_vit", weights, "data.channels=1")).net.model
    assert net.pos_embed.shape[1] == 1 + 2 * 2
    torch.testing.assert_close(net.patch_embed.proj.weight[:, 0], model.patch_embed.proj.weight.sum(1))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnett18", "Did you mean resnet18"),
        ("resnet18.a1_in1", "Did you mean resnet18.a1_in1k"),
        ("conv-4", "Did you mean conv4"),
        (
            "vit_small_patch14_dinov2",
            "cannot load the pretrained weights of vit_small_patch14_dinov2.lvd142m",
        ),
    ],
)
def test_a_model_that_cannot_be_had_is_explained(name, message, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", offline)
    with pytest.raises(UserError, match=message):
        build_backbone(settings_for(name, "model.options.depth=1"))


def test_a_file_must_fit_whole(tmp_path):
    _, weights = saved_model(tmp_path, "test_resnet")
    path = tmp_path / "weights.safetensors"
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    fewer = {name: value for name, value in tensors.items() if name != "bn1.weight"}
    for wrong, named in ((fewer, "bn1.weight"), (tensors | {"layer9.weight": torch.ones(1)}, "layer9")):
        save_file(wrong, path)
        for name in ("test_resnet", "conv4"):
            with pytest.raises(UserError, match=f"does not fit {name}" + f".*{named}" * (name != "conv4")):
                build_backbone(settings_for(name, weights))


def test_a_torch_checkpoint_loads_and_its_code_never_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    source = build_backbone(settings_for("conv4"))
    state = source.net.state_dict(prefix="module.")
    settings = settings_for("conv4", f"model.weights={tmp_path / 'last.pt'}")
    torch.save({"epoch": 3, "state_dict": state}, tmp_path / "last.pt")
    loaded = build_backbone(settings)
    torch.testing.assert_close(loaded.state_dict(), source.state_dict())
    assert loaded.outside_data.startswith("last.pt (sha256 ")

    torch.save({"state_dict": state, "extra": Trap()}, tmp_path / "last.pt")
    with pytest.raises(UserError, match="holds code"):
        build_backbone(settings)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("choice", ["none", "subset", "all"])
def test_the_outer_loop_trains_what_was_chosen(tmp_path, choice):
    _, weights = saved_model(tmp_path, "test_vit")
    settings = settings_for("test_vit", weights, f"train.backbone={choice}", f"run.dir={tmp_path / 'run'}")
    before = build_backbone(settings).state_dict(prefix="backbone.")
    assert "weights.safetensors" in train(settings)["outside_data"]
    after = last_weights(tmp_path / "run")
    moved = {name for name, value in before.items() if not torch.equal(value, after[name])}
    vectors = {name for name, value in before.items() if value.dim() == 1}
    assert moved == {"none": set(), "subset": vectors, "all": set(before)}[choice]


def test_a_run_resumes_and_reopens_without_its_source_but_not_from_another(tmp_path, photos):
    _, weights = saved_model(tmp_path, "test_resnet")
    settings = settings_for("test_resnet", weights, f"run.dir={tmp_path / 'run'}")
    results = train(settings)
    saved_model(tmp_path, "test_resnet", num_classes=3)
    with pytest.raises(UserError, match="from other weights"):
        train(settings)
    (tmp_path / "weights.safetensors").unlink()
    RunFolder(tmp_path / "run").results.unlink()
    assert train(settings) == results
    assert load_trained(tmp_path / "run").provenance.outside_data == results["outside_data"]
    assert dist_msml.load(tmp_path / "run").adapt(photos / "support").classes == ["bars", "dots", "net"]


def test_outside_data_names_the_tag_and_random_weights_have_none():
    assert (
        build_backbone(settings_for("test_vit"), pretrained=False).outside_data == "timm/test_vit.r160_in1k"
    )
    assert build_backbone(settings_for("test_vit", "model.weights=random")).outside_data is None


def test_a_runs_weights_are_never_scored_on_their_own_classes(tmp_path, trained):
    shutil.copy(trained("data.train_on=train+val") / "model.safetensors", tmp_path)
    weights = f"model.weights={tmp_path / 'model.safetensors'}"
    with pytest.raises(UserError, match=r"were trained on .* of the val classes"):
        tiny_run(tmp_path / "leak", weights, "eval.split=val")
    tiny_run(tmp_path / "run", weights, "pretrain.epochs=0", "train.steps=0")
    ours, theirs = last_weights(tmp_path / "run"), load_file(tmp_path / "model.safetensors")
    assert all(torch.equal(value, theirs[name]) for name, value in ours.items() if "backbone" in name)


def test_second_order_gradients_pass_through_attention():
    overrides = ["model.weights=random", "method.name=metasgd", "method.steps=1", "train.backbone=all"]
    torch.manual_seed(0)
    tasks = Tasks(torch.randn(1, 4, 3, 32, 32).double(), torch.arange(2)[None], 2)
    settings = settings_for("test_vit", *overrides, "model.options.depth=1", "method.feature_length=1")
    method = build_method(replace(settings, {"method.step_size": 0.5})).double()
    weight = method.backbone.net.model.blocks[0].attn.qkv.weight
    direction = torch.randn_like(weight)
    (gradient,) = torch.autograd.grad(method(tasks, [1]).square().sum(), weight)
    ends = []
    for step in (1e-7, -2e-7):
        with torch.no_grad():
            weight += step * direction
            ends.append(method(tasks, [1]).square().sum())
    torch.testing.assert_close((gradient * direction).sum(), (ends[0] - ends[1]) / 2e-7, rtol=1e-4, atol=0)
