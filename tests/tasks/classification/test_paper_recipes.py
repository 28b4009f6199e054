"""The features and recipes of the motor and chatter papers."""

import numpy as np
import pytest
import pywt
from hypothesis import given
from hypothesis import strategies as st
from scipy import interpolate, signal, special
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import cross_val_score
from sounds import RATE_HZ, make_motor_sound, make_noise, make_tone, save_recording

import machinear
from machinear import Classifier, InputError
from machinear.features.mel import apply_pre_emphasis
from machinear.tasks.classification.features import SplineSpectrum, ThirteenFeatures, compute_bspline_basis
from machinear.tasks.classification.recipe import Fitting
from machinear.tasks.papers.motor import BayesianMotorSplines, SoftmaxPosterior


def make_hums(seed):
    return [
        make_noise(0.5, seed=seed + index) + make_tone((700, 1500, 3100)[index % 3], 0.5, level=0.1)
        for index in range(24)
    ]


@given(st.integers(1, 400), st.sampled_from([200, 1000, 44_100]), st.sampled_from([0.0, 1e-8, 1.0]))
def test_features_are_finite_for_any_length_rate_and_level(length, rate_hz, level):
    pieces = level * np.random.default_rng(0).standard_normal((2, length), np.float32)

    for extractor in (SplineSpectrum(rate_hz / 2), ThirteenFeatures(rate_hz)):
        assert np.isfinite(extractor(pieces, rate_hz)).all()


def test_spline_features_match_scipy_integrals_of_equation_12():
    samples = make_motor_sound()[:RATE_HZ]
    magnitudes = np.abs(np.fft.rfft(samples - samples.mean()))
    points = np.linspace(0, 1, len(magnitudes))
    knots = np.r_[[0] * 3, np.linspace(0, 1, 43), [1] * 3]
    spectrum = interpolate.make_lsq_spline(points, (magnitudes - magnitudes.min()) / np.ptp(magnitudes), knots, k=3)
    beta = interpolate.BSpline(knots, np.random.default_rng(0).normal(size=45), 3)

    [values] = SplineSpectrum(RATE_HZ / 2)(samples[None], RATE_HZ)

    assert compute_bspline_basis(points, 45) @ beta.c == pytest.approx(beta(points))
    assert values @ beta.c == pytest.approx(np.trapezoid(beta(points) * spectrum(points), points), rel=0.01)


def test_thirteen_features_match_analytic_values():
    samples = np.r_[0, make_tone(1000, level=0.4) + make_tone(2000, level=0.1) + make_tone(3000, level=0.02)].astype(
        np.float32
    )
    peaks = np.abs(1 - 0.98 * np.exp(-2j * np.pi * np.array([1000, 2000, 3000]) / RATE_HZ)) * [0.4, 0.1, 0.02]
    emphasized = signal.lfilter([1, -0.98], 1, samples)[1:]
    extractor = ThirteenFeatures(RATE_HZ)

    values = dict(zip(extractor.column_names(), 10 ** (extractor(samples[None], RATE_HZ)[0] / 20)))

    assert apply_pre_emphasis(samples, 0.98) == pytest.approx(emphasized, abs=1e-6)
    assert [values[f"P{n}"] for n in range(1, 6)] == pytest.approx([*peaks, peaks[:2].sum(), peaks.sum()], rel=0.01)
    assert values["peak amplitude"] == pytest.approx(np.abs(emphasized).max(), rel=1e-3)
    assert values["D1"] ** 2 == pytest.approx(np.sum(pywt.dwt(emphasized, "db5")[1] ** 2) / RATE_HZ, rel=1e-3)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        pytest.param("motor-splines", {}, id="motor-splines"),
        pytest.param("motor-splines-bayes", {"splines": 20, "draws": 40}, id="motor-splines-bayes"),
        pytest.param("chatter-mlp", {"layout": "13-10-1"}, id="chatter-mlp"),
        pytest.param("chatter-mlp", {"optimiser": "sgd"}, id="chatter-mlp sgd"),
    ],
)
def test_saved_recipe_predicts_at_another_rate(tmp_path, recipe, settings):
    labels = list("abc") * 8
    Classifier(recipe, settings=settings, rate_hz=RATE_HZ).fit(make_hums(0), labels).save(tmp_path / "m.ear")

    resampled = [signal.resample(samples, 24_000) for samples in make_hums(50)]
    rows = machinear.load(tmp_path / "m.ear").predict(resampled, rate_hz=48_000)

    assert balanced_accuracy_score(labels, [row["label"] for row in rows]) > 0.9


def test_motor_splines_exceeds_the_papers_accuracy(data):
    paths = [path for name in ("teeth-1", "teeth-2", "teeth-5") for path in sorted((data / "drill" / name).iterdir())]

    scores = cross_val_score(Classifier("motor-splines"), paths, [path.parent.name for path in paths], cv=3)

    assert scores.mean() > 0.9


def test_posterior_draws_match_quadrature_for_separable_classes():
    features = np.array([-6.0, -3.0, 4.0, 9.0])
    labels = np.array([0, 0, 1, 1])
    slopes = np.linspace(-10, 10, 4001)
    # The slope is the difference of two standard normal coefficients.
    density = np.exp(-(slopes**2) / 4) * special.expit(np.outer(slopes, features * (2 * labels - 1))).prod(axis=1)
    expected = np.interp([0.05, 0.5, 0.95], density.cumsum() / density.sum(), slopes)
    posterior = SoftmaxPosterior(features[:, None], labels)

    draws = posterior.sample(posterior.fit_laplace(), 4000, seed=0)

    assert np.quantile(draws[:, 0, 1] - draws[:, 0, 0], [0.05, 0.5, 0.95]) == pytest.approx(expected, rel=0.12)


def fit_credible_band(piece_count):
    """Return a smooth true coefficient function, and the 90% band that is fitted to data simulated from it."""
    generator = np.random.default_rng(0)
    coefficients = 0.6 * np.sin(np.linspace(0, 2 * np.pi, 20))
    values = generator.standard_normal((piece_count, 20))
    labels = (generator.random(piece_count) < special.expit(values @ coefficients)).astype(int)
    head = BayesianMotorSplines(splines=20).head(Fitting(None, values, labels, None, seed=0))
    return coefficients, *np.quantile(head.weights[:, :, 1] - head.weights[:, :, 0], [0.05, 0.95], axis=0)


def test_credible_band_covers_the_true_coefficients():
    coefficients, low, high = fit_credible_band(300)

    assert np.mean((low <= coefficients) & (coefficients <= high)) >= 0.8


def test_credible_band_narrows_with_more_data():
    few_width, many_width = (np.mean(high - low) for _, low, high in map(fit_credible_band, (40, 600)))

    assert many_width < few_width / 2


def test_bayesian_report_describes_the_credible_band(cli, tmp_path):
    for index, samples in enumerate(make_hums(0)[:12]):
        save_recording(tmp_path / f"in/{'abc'[index % 3]}/{index}.wav", samples)
    options = ["--recipe", "motor-splines-bayes", "--set", "splines=12", "--set", "draws=40"]

    cli("train", "classifier", "in", "-o", "m.ear", "--report", "r.html", *options)

    assert "90% credible band" in (tmp_path / "r.html").read_text()


def test_bayesian_recipe_refuses_too_many_coefficients():
    with pytest.raises(InputError, match="at most 1000 coefficients"):
        Classifier("motor-splines-bayes", settings={"splines": 400}, rate_hz=RATE_HZ).fit(make_hums(0), list("abc") * 8)
