"""episode.query_dirichlet"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_msml import UserError
from dist_msml.core.streams import Stream
from dist_msml.data.episodes import Episodes
from dist_msml.settings import EpisodeSettings
from tests.support import evaluate, metrics, tiny_run


def episodes(counts, concentration, **shape):
    return Episodes(np.array(counts), EpisodeSettings(query_dirichlet=concentration, **shape), 0, Stream.TEST)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.integers(2, 6),
    st.integers(1, 4),
    st.integers(1, 4),
    st.lists(st.integers(8, 30), min_size=6, max_size=9),
    st.sampled_from([1e-4, 0.3, 2, 1e6]),
)
def test_only_the_queries_differ_from_the_even_episode(ways, shots, queries, counts, concentration):
    uneven, even = (
        episodes(counts, c, ways=ways, shots=shots, queries=queries) for c in (concentration, None)
    )
    draw, owner, s = uneven.draw(range(10)), np.repeat(np.arange(len(counts)), counts), ways * shots
    assert np.array_equal(draw.rows[:, :s], even.draw(range(10)).rows[:, :s])
    assert np.array_equal(draw.rows[7:8], uneven.draw([7]).rows)
    assert uneven.draw([]).rows.shape == (0, ways * (shots + queries))
    for rows, labels, _ in zip(*draw, strict=True):
        assert len(set(rows)) == ways * (shots + queries)
        assert len(set(owner[rows])) == len(set(zip(owner[rows], labels, strict=True))) == ways


def test_the_shares_follow_the_dirichlet_distribution():
    large = episodes([600] * 20, 2)
    labels = large.draw(range(2000)).labels[:, 5:]
    shares = (labels[..., None] == np.arange(5)).mean(1)
    assert shares.mean(0) == pytest.approx([0.2] * 5, abs=0.01)
    assert shares.var() == pytest.approx(0.2 * 0.8 / (5 * 2 + 1), rel=0.05)
    assert labels[:, 0].mean() == pytest.approx(2, abs=0.1)  # a query's position says nothing
    assert large.facts(100)["capped_episodes"] == 0
    assert episodes([20] * 20, 2).facts(100)["capped_episodes"] > 80


def test_a_run_trains_and_tests_on_uneven_queries(tmp_path):
    quick = ["pretrain.epochs=0", "train.steps=2"]
    results = tiny_run(tmp_path / "uneven", *quick, "episode.query_dirichlet=0.5")
    tiny_run(tmp_path / "even", *quick)
    assert results["query_dirichlet"] == 0.5
    assert metrics(tmp_path / "uneven", "train")[0]["loss"] != metrics(tmp_path / "even", "train")[0]["loss"]
    even = evaluate(tmp_path / "uneven", "episode.query_dirichlet=None")
    assert even["query_dirichlet"] is None and even["loss"] != results["loss"]
    with pytest.raises(UserError, match=r"(?s)cannot be uneven.*episode.queries=18"):
        evaluate(tmp_path / "uneven", "episode.queries=19")
    assert evaluate(tmp_path / "uneven", "episode.queries=18")["capped_episodes"] > 0
