"""The recipes of "Functional Logistic Regression for Motor Fault Classification Using Acoustic Data in Frequency
Domain": the paper's method, and the Bayesian version that it proposes as a next step.
"""

import math
from dataclasses import dataclass
from itertools import product
from typing import ClassVar, NamedTuple

import numpy as np

from machinear.core import Array, InputError
from machinear.tasks.classification.features import SplineSpectrum
from machinear.tasks.classification.heads import Dense, PosteriorHead
from machinear.tasks.classification.recipe import ClassifierRecipe, Fitting

_LOGIT_SCALES = (1.0, 3.0, 10.0, 30.0, 100.0)  # Prior standard deviations of a logit, from vague to separable classes.
_SMOOTHNESS_WEIGHTS = (1.0, 30.0, 1000.0)  # They correlate the coefficients over about 1, 2 and 6 splines.
_INTERCEPT_FRACTION = 0.25  # The intercept's prior variance, relative to that of the functional term.
_MAX_PARAMETER_COUNT = 1000  # Bounds the Hessian, whose factorisation dominates the training time.
_MAX_NEWTON_STEPS = 100  # The log posterior is concave, so a few dozen steps suffice.
_LEAPFROG_STEP_COUNT = 8  # With steps near 0.3, this spans a quarter period of the whitened posterior.
_CHAIN_COUNT = 20  # Chains run as one array, which amortises NumPy's call overhead.
_WARM_UP_COUNT = 40  # Iterations that adapt the step size. Chains start at the mode.
_TARGET_ACCEPTANCE = 0.8  # The usual target for Hamiltonian Monte Carlo.


@dataclass(frozen=True)
class MotorSplines(ClassifierRecipe):
    """Functional logistic or softmax regression on a B-spline basis.

    Attributes:
        splines: The number of B-splines, for the spectrum and for the coefficient function.
        order: Their order; 4 is cubic.
        penalty: The weight of the ridge penalty, without which separable classes have no finite fit.
    """

    splines: int = 45
    order: int = 4
    penalty: float = 1.0

    def __post_init__(self) -> None:
        if not self.penalty > 0:
            raise InputError(f"penalty must be positive, got {self.penalty}.")

    def features(self, rate_hz: int, max_hz: float) -> SplineSpectrum:
        return SplineSpectrum(max_hz, self.splines, self.order)

    def head(self, fitting: Fitting) -> Dense:
        from sklearn.linear_model import LogisticRegression

        mean = fitting.values.mean(axis=0)
        scale = fitting.values.std(axis=0) + 1e-12
        regression = LogisticRegression(class_weight="balanced", max_iter=2000)
        regression.fit((fitting.values - mean) / scale, fitting.labels, np.full(len(fitting.labels), 1 / self.penalty))
        return Dense.from_standardized(mean, scale, [regression.coef_.T], [regression.intercept_])


@dataclass(frozen=True)
class BayesianMotorSplines(ClassifierRecipe):
    """Bayesian functional logistic or softmax regression with a P-spline prior (Lang and Brezger, 2004).

    The prior penalises second differences of the standardised coefficients. Its scale and smoothness maximise the
    Laplace approximation of the marginal likelihood, and Hamiltonian Monte Carlo then samples the posterior.

    Attributes:
        splines, order: As for `MotorSplines`.
        draws: The number of posterior draws that the model stores.
    """

    is_calibrated: ClassVar[bool] = True
    splines: int = 45
    order: int = 4
    draws: int = 400

    def __post_init__(self) -> None:
        if not _CHAIN_COUNT <= self.draws <= 10_000:
            raise InputError(f"draws must be from {_CHAIN_COUNT} to 10000, got {self.draws}.")

    def features(self, rate_hz: int, max_hz: float) -> SplineSpectrum:
        return SplineSpectrum(max_hz, self.splines, self.order)

    def head(self, fitting: Fitting) -> PosteriorHead:
        parameter_count = (fitting.values.shape[1] + 1) * fitting.class_count
        if parameter_count > _MAX_PARAMETER_COUNT:
            raise InputError(
                f"The Bayesian recipe takes at most {_MAX_PARAMETER_COUNT} coefficients, (features + 1) x classes, "
                f"and this data needs {parameter_count}. Use fewer splines or classes."
            )
        mean = fitting.values.mean(axis=0, dtype=float)
        scale = fitting.values.std(axis=0, dtype=float) + 1e-12
        design = np.c_[(fitting.values - mean) / scale, np.ones(len(fitting.labels))]
        candidates = []
        for logit_scale, smoothness in product(_LOGIT_SCALES, _SMOOTHNESS_WEIGHTS):
            prior_factor = logit_scale * self._make_prior_factor(design, smoothness)
            posterior = SoftmaxPosterior(design @ prior_factor, fitting.labels)
            candidates.append((posterior.fit_laplace(), posterior, prior_factor))
        laplace, posterior, prior_factor = max(candidates, key=lambda candidate: candidate[0].log_evidence)
        coefficients = prior_factor @ posterior.sample(laplace, self.draws, fitting.seed)
        # The likelihood does not depend on the mean over classes, so that part of a draw is prior noise.
        coefficients -= coefficients.mean(axis=2, keepdims=True)
        weights = coefficients[:, :-1] / scale[:, None]
        return PosteriorHead(weights, coefficients[:, -1] - mean @ weights)

    def _make_prior_factor(self, design: Array, smoothness: float) -> Array:
        """Return a square root of the prior covariance, scaled so that the functional term has unit variance."""
        feature_count = design.shape[1] - 1
        differences = np.diff(np.eye(feature_count)[: self.splines], 2, axis=0)
        factor = np.zeros((feature_count + 1, feature_count + 1))
        precision = np.eye(feature_count) + smoothness * differences.T @ differences
        factor[:-1, :-1] = np.linalg.cholesky(np.linalg.inv(precision))
        factor /= math.sqrt(np.square(design @ factor).sum(axis=1).mean()) + 1e-12
        factor[-1, -1] = math.sqrt(_INTERCEPT_FRACTION)
        return factor


class LaplaceFit(NamedTuple):
    """A Gaussian approximation of a posterior: its mode, ``(features, classes)``, and its Hessian's Cholesky factor."""

    mode: Array
    hessian_factor: Array
    log_evidence: float


class SoftmaxPosterior:
    """The posterior of softmax regression with a standard normal prior, and classes weighted equally.

    Args:
        design: ``(pieces, features)``.
        labels: ``(pieces,)`` class indices, from 0 with none missing.
    """

    def __init__(self, design: Array, labels: Array) -> None:
        counts = np.bincount(labels)
        self._design = design
        self._targets = np.eye(len(counts))[:, labels]
        self._row_weights = counts.mean() / counts[labels]

    def fit_laplace(self) -> LaplaceFit:
        """Find the mode by Newton's method with step halving."""
        mode = np.zeros((self._design.shape[1], len(self._targets)))
        for _ in range(_MAX_NEWTON_STEPS):
            energy, gradient, probabilities = self._compute_energy(mode)
            hessian = self._compute_hessian(probabilities)
            step = np.linalg.solve(hessian, gradient.ravel()).reshape(mode.shape)
            if np.vdot(step, gradient) < 1e-4:
                break
            while self._compute_energy(mode - step)[0] > energy:
                step /= 2
            mode = mode - step
        factor = np.linalg.cholesky(hessian)
        return LaplaceFit(mode, factor, float(-energy - np.log(factor.diagonal()).sum()))

    def sample(self, laplace: LaplaceFit, draw_count: int, seed: int) -> Array:
        """Return ``(draw_count, features, classes)`` by Hamiltonian Monte Carlo (Neal, 2011), whitened by `laplace`."""
        generator = np.random.default_rng(seed)
        whitening = np.linalg.inv(laplace.hessian_factor)

        def to_coefficients(positions: Array) -> Array:
            return laplace.mode + (positions @ whitening).reshape(-1, *laplace.mode.shape)

        def compute_potential(positions: Array) -> tuple[Array, Array]:
            energies, gradients, _ = self._compute_energy(to_coefficients(positions))
            return energies, gradients.reshape(positions.shape) @ whitening.T

        positions = np.zeros((_CHAIN_COUNT, laplace.mode.size))
        step_size = 0.2
        draws = []
        for iteration in range(_WARM_UP_COUNT + math.ceil(draw_count / _CHAIN_COUNT)):
            momenta = generator.standard_normal(positions.shape)
            steps = step_size * generator.uniform(0.5, 1.5, (_CHAIN_COUNT, 1))
            energies, gradients = compute_potential(positions)
            initial_hamiltonians = energies + np.square(momenta).sum(axis=1) / 2
            proposals = positions.copy()
            for _ in range(_LEAPFROG_STEP_COUNT):
                momenta -= steps / 2 * gradients
                proposals += steps * momenta
                energies, gradients = compute_potential(proposals)
                momenta -= steps / 2 * gradients
            acceptances = np.exp(np.minimum(0, initial_hamiltonians - energies - np.square(momenta).sum(axis=1) / 2))
            is_accepted = generator.random(_CHAIN_COUNT) < acceptances
            positions[is_accepted] = proposals[is_accepted]
            if iteration < _WARM_UP_COUNT:
                step_size *= math.exp(acceptances.mean() - _TARGET_ACCEPTANCE)
            else:
                draws.append(to_coefficients(positions))
        return np.concatenate(draws)[:draw_count]

    def _compute_energy(self, coefficients: Array) -> tuple[Array, Array, Array]:
        """Return the negative log posterior of ``(..., features, classes)``, its gradient, and the probabilities."""
        # With pieces on the last axis, the reductions over classes are vectorised.
        logits = coefficients.mT @ self._design.T
        logits -= logits.max(axis=-2, keepdims=True)
        probabilities = np.exp(logits)
        totals = probabilities.sum(axis=-2, keepdims=True)
        probabilities /= totals
        log_likelihood = ((logits * self._targets).sum(axis=-2) - np.log(totals[..., 0, :])) @ self._row_weights
        gradient = coefficients + ((self._row_weights * (probabilities - self._targets)) @ self._design).mT
        return np.square(coefficients).sum(axis=(-2, -1)) / 2 - log_likelihood, gradient, probabilities.mT

    def _compute_hessian(self, probabilities: Array) -> Array:
        rows = np.sqrt(self._row_weights)[:, None] * self._design
        products = (rows[:, :, None] * probabilities[:, None]).reshape(len(rows), -1)
        hessian = np.eye(products.shape[1]) - products.T @ products
        class_count = probabilities.shape[1]
        for label in range(class_count):
            hessian[label::class_count, label::class_count] += rows.T @ products[:, label::class_count]
        return hessian
