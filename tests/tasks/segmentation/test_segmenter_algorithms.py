import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from machinear import Segment
from machinear.tasks.segmentation.augmentation import UNTAGGED
from machinear.tasks.segmentation.metrics import compute_edit_distance, compute_event_scores
from machinear.tasks.segmentation.tagging import Tagger, ViterbiDecoder, ViterbiStream
from machinear.tasks.segmentation.training import compute_gradients


@given(st.integers(0, 2**32 - 1), st.lists(st.integers(1, 3), min_size=3, max_size=4))
@settings(max_examples=10)
def test_chunked_viterbi_matches_textbook_decoding_of_three_chunks(seed, batch_sizes):
    scores = np.random.default_rng(seed).integers(-80_000, 0, (64 * sum(batch_sizes), 9)).astype(np.float32)
    tags = np.arange(9)
    transitions = np.full((9, 9), -np.inf)
    transitions[tags, tags] = transitions[tags[:-1], tags[1:]] = transitions[[4, 8], 0] = 0
    transitions[np.ix_([0, 4, 8], [1, 5])] = -15_000.5

    def decode_centre_chunk(window):
        best = np.zeros(9)
        paths = [[] for _ in tags]
        for frame in window:
            candidates = best[:, None] + transitions
            paths = [paths[source] + [state] for state, source in enumerate(candidates.argmax(axis=0))]
            best = candidates.max(axis=0) + frame
        return paths[best.argmax()][64:128]

    stream = ViterbiStream(ViterbiDecoder((4, 4), 15_000.5))
    actual = np.concatenate([stream(batch) for batch in np.split(scores, 64 * np.cumsum(batch_sizes)[:-1])])
    expected = [tag for start in range(0, len(scores) - 128, 64) for tag in decode_centre_chunk(scores[start:][:192])]
    assert actual[128:].tolist() == expected


def test_tagger_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    weights = [rng.normal(0, 0.4, shape) for shape in [(3, 4), (12, 4), (12, 4), (4, 5)]]
    biases = [rng.normal(0, 0.4, weight.shape[1]) for weight in weights]
    inputs = rng.normal(size=(96, 3))
    tags = np.r_[[UNTAGGED] * 32, rng.integers(5, size=32), [UNTAGGED] * 32]

    def compute_loss():
        log_p = Tagger(np.zeros(3), np.ones(3), tuple(weights), tuple(biases))(inputs)
        return -(0.98 * log_p[np.arange(32), tags[32:64]].sum() + 0.02 * log_p.mean(axis=1).sum()) / 96

    for parameter, gradient in zip(weights + biases, compute_gradients(weights, biases, inputs, tags), strict=True):
        initial_loss = compute_loss()
        step = rng.normal(0, 1e-7, parameter.shape)
        parameter += step
        assert compute_loss() - initial_loss == pytest.approx((gradient * step).sum(), rel=1e-3)


def test_event_scores_match_worked_example():
    truth = [Segment(0, 2, "a"), Segment(4, 6, "a")]
    predictions = [Segment(0.5, 2, "a"), Segment(5.5, 8, "a")]
    scores = compute_event_scores([(truth, predictions, 10)])
    names = ["event_f1", "boundary_error_s", "time_precision", "time_recall", "false_positive_area", "paper_f1"]
    assert [scores[name] for name in names] == pytest.approx([0.5, 0.25, 0.5, 0.5, 0.2, 1 / 1.4])


@given(st.text("abc", max_size=12), st.text("abc", max_size=12))
def test_edit_distance_matches_dynamic_programming(first, second):
    row = list(range(len(second) + 1))
    for row_index, first_label in enumerate(first, 1):
        previous = row
        row = [row_index]
        for column, second_label in enumerate(second):
            row.append(min(previous[column] + (first_label != second_label), previous[column + 1] + 1, row[-1] + 1))
    assert compute_edit_distance(first, second) == row[-1]
