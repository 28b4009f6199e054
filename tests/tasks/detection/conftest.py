import warnings

import pytest
from sounds import RATE_HZ, make_motor_sound

from machinear import Audio, Detector, InputWarning


@pytest.fixture(scope="session")
def model():
    """A detector that has learned two minutes of the simulated motor."""
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        return Detector().fit(Audio(make_motor_sound(seconds=120), RATE_HZ)).model_
