import pytest
import torch

import dist_msml
from dist_msml.core.errors import UserError
from dist_msml.methods.base import cosine_to_means
from dist_msml.models.transforms.whitening import Whitening
from dist_msml.runs.trained import load_trained


def test_what_varies_within_training_classes_is_damped_for_unseen_ones():
    torch.manual_seed(0)
    noise = torch.tensor([5.0] * 2 + [0.5] * 62)
    features = torch.randn(40, 1, 64) * 0.5 + torch.randn(40, 20, 64) * noise
    whitening = Whitening(64)
    whitening.fit(features[:20].flatten(0, 1), [20] * 20)

    def accuracy(x):
        scores = cosine_to_means(x[None, :, 0], torch.arange(20)[None], x[None, :, 1:].flatten(1, 2), 20)
        return (scores[0].argmax(-1) == torch.arange(20).repeat_interleave(19)).float().mean()

    assert accuracy(whitening(features[20:])) > accuracy(features[20:]) + 0.2


def test_a_run_fits_its_whitening_and_predicts_with_it(trained, photos):
    folder = trained("method.whiten=true")
    matrix = load_trained(folder).method.feature_transforms.whiten.matrix
    assert 0 < torch.linalg.eigvalsh(matrix).min() < 0.9
    whitened, plain = (
        dist_msml.load(folder, f"method.whiten={flag}").adapt(photos / "support") for flag in (True, False)
    )
    image = photos / "new" / "net-0.png"
    assert (whitened.probabilities(image) != plain.probabilities(image)).any()


def test_features_that_depend_on_the_task_are_refused(trained):
    with pytest.raises(UserError, match=r"needs model\.norm=frozen"):
        trained("method.whiten=true", "model.norm=support")
