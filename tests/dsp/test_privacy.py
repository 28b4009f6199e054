"""What resynthesis preserves of speech and of faults. benchmarks/privacy.py also uses a speech recogniser."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats

from machinear.dsp.privacy import remove_speech
from machinear.io.recordings import read

RATE_HZ = 16_000
TIMES_S = np.arange(12 * RATE_HZ) / RATE_HZ
NOISE = np.random.default_rng(0).standard_normal(len(TIMES_S))


def filter_band(samples, low_hz=2000, high_hz=4000):
    return signal.sosfilt(signal.butter(4, [low_hz, high_hz], "band", fs=RATE_HZ, output="sos"), samples)


def correlate_envelopes(first, second):
    """Return the mean correlation of third-octave envelopes over 0.4 s, the basis of the STOI intelligibility score."""
    hz, _, spectra = signal.stft(np.stack([first, second]), RATE_HZ, nperseg=512)
    edges_hz = 150 * 2 ** (np.arange(16) / 3)
    bands = [np.linalg.norm(spectra[:, (hz >= low) & (hz < high)], axis=1) for low, high in pairwise(edges_hz)]
    levels = np.stack(bands, 1)
    z_scores = stats.zscore(levels[..., : levels.shape[-1] // 25 * 25].reshape(2, 15, -1, 25), axis=-1)
    return np.mean(z_scores[0] * z_scores[1])


def synthesize_monotone_voice():
    """Return syllables at a constant pitch, which is the speech that most resembles a machine's tones."""
    random = np.random.default_rng(1)
    excitation = signal.sawtooth(2 * np.pi * 120 * TIMES_S)
    syllables = np.split(excitation, np.sort(random.integers(0, len(TIMES_S), 50)))
    formants_hz = random.uniform([300, 1000], [800, 3000], (len(syllables), 2))
    return np.concatenate(
        [
            np.hanning(len(syllable)) * sum(filter_band(syllable, hz, 1.2 * hz) for hz in pair_hz)
            for syllable, pair_hz in zip(syllables, formants_hz)
        ]
    )


@pytest.mark.parametrize("duration_s", [2, 12])
@pytest.mark.parametrize("noise_rms", [0.001, 0.3])
@pytest.mark.parametrize("speaker", ["recorded", "monotone"])
def test_syllable_envelopes_are_removed(request, speaker, noise_rms, duration_s):
    is_synthetic = speaker == "monotone"
    voice = (
        synthesize_monotone_voice() if is_synthetic else read(request.getfixturevalue("data") / "voices.flac").samples
    )
    original = (voice[: len(TIMES_S)] / voice.std() + noise_rms * NOISE)[: duration_s * RATE_HZ]

    assert correlate_envelopes(voice[: len(original)], original) > 0.4
    assert abs(correlate_envelopes(original, remove_speech(original, RATE_HZ, seed=0))) < 0.15


def test_tone_and_noise_spectrum_are_preserved():
    original = 0.01 * NOISE + 0.05 * filter_band(NOISE[::-1], 5000, 6000) + 0.02 * np.sin(2 * np.pi * 3111.3 * TIMES_S)

    result = remove_speech(original, RATE_HZ, seed=0)

    before_db, after_db = (10 * np.log10(signal.welch(x, RATE_HZ, nperseg=256)[1][2:-2]) for x in (original, result))
    assert 2 * np.abs(np.mean(result * np.exp(-2j * np.pi * 3111.3 * TIMES_S))) == pytest.approx(0.02, rel=0.05)
    assert np.abs(after_db - before_db).max() < 1.5


@pytest.mark.parametrize("impact_hz", [6, 23.7, 107.3, 311])
def test_periodic_impacts_keep_rate_and_modulation_depth(impact_hz):
    original = NOISE + 6 * filter_band(NOISE[::-1] * np.exp(-(TIMES_S % (1 / impact_hz)) / 0.001))

    result = remove_speech(original, RATE_HZ, seed=0)

    phasor = np.exp(-2j * np.pi * impact_hz * TIMES_S)
    before, after = (np.abs(np.mean(filter_band(x) ** 2 * phasor)) for x in (original, result))
    assert 10 * np.log10(after / before) == pytest.approx(0, abs=3)


def test_isolated_impacts_keep_their_times():
    expected_s = np.array([1.3, 2.1, 5.75, 6.4, 10.2])
    envelope = sum((onset_s <= TIMES_S) * np.exp(-np.abs(TIMES_S - onset_s) / 0.004) for onset_s in expected_s)

    result = remove_speech(NOISE + 20 * filter_band(NOISE[::-1] * envelope), RATE_HZ, seed=0)

    power = np.convolve(filter_band(result) ** 2, np.ones(80) / 80, "same")
    peaks = signal.find_peaks(power, height=8 * np.median(power), distance=RATE_HZ // 10)[0]
    assert peaks / RATE_HZ == pytest.approx(expected_s, abs=0.01)


def test_fault_does_not_spread_to_earlier_blocks():
    result = remove_speech(0.01 * NOISE + (TIMES_S > 8) * np.sin(2 * np.pi * 3000 * TIMES_S), RATE_HZ, seed=0)

    assert filter_band(result)[: 3 * RATE_HZ].std() < 0.01
    assert filter_band(result)[10 * RATE_HZ :].std() > 0.5


@given(
    st.sampled_from([100, 1000, 8000, 11_025, 96_000]),
    st.floats(0, 7),
    st.sampled_from([1e-9, 1.0, 1e5]),
    st.floats(0, 1),
)
def test_output_has_same_length_and_bounded_energy(rate_hz, duration_s, scale, silent_fraction):
    samples = np.resize(scale * NOISE, round(duration_s * rate_hz)).astype(np.float32)
    samples[: round(silent_fraction * len(samples))] = 0

    result = remove_speech(samples, rate_hz)

    assert (result.shape, result.dtype) == (samples.shape, np.float32)
    assert np.square(result, dtype=float).sum() <= 4 * np.square(samples, dtype=float).sum()
