"""The live spectrogram and level of a sensor."""

from machinear.dsp.spectra import compute_power_spectrum, power_to_db
from machinear.monitor.ring_buffer import RingBuffer
from machinear.monitor.store.writer import StoreWriter

_CHUNK_S = 0.5  # No word is intelligible from spectra that are averaged over this time.
_COLUMNS_PER_CHUNK = 4  # The FFT is vectorised over four frames.
_MIN_LIVE_CHUNKS = 2  # Halves the overhead of NumPy's calls, which is most of the cost.
_MAX_FFT_SIZE = 2048
_MAX_BAND_COUNT = 256


class LiveSpectrogram:
    """Stores eight spectra a second or, if `is_private`, their mean over each half second.

    Attributes:
        level_db: The level of the last half second, in dB relative to full scale.
    """

    def __init__(self, sensor: str, writer: StoreWriter, is_private: bool) -> None:
        self.level_db: float | None = None
        self._sensor = sensor
        self._writer = writer
        self._is_private = is_private

    def start_session(self, ring: RingBuffer) -> None:
        self._ring = ring
        self._end_s = 0.0

    def update(self) -> None:
        """Process the whole chunks that have arrived since the last call."""
        session = self._ring.session
        chunk_count = int((self._ring.end_s - self._end_s) / _CHUNK_S)
        if chunk_count < (1 if session.path else _MIN_LIVE_CHUNKS):
            return
        start_s = self._end_s
        self._end_s += chunk_count * _CHUNK_S
        samples = self._ring.read_range(start_s, self._end_s)
        column_count = chunk_count * _COLUMNS_PER_CHUNK
        hop = len(samples) // column_count
        fft_size = min(_MAX_FFT_SIZE, 1 << (hop.bit_length() - 1))
        frames = samples[: column_count * hop].reshape(chunk_count, -1, hop)[..., :fft_size]
        power = compute_power_spectrum(frames - frames.mean())[..., 1:]
        if self._is_private:
            power = power.mean(axis=1, keepdims=True)
        bands = power.reshape(*power.shape[:2], min(_MAX_BAND_COUNT, fft_size // 2), -1).sum(axis=-1)
        for index, levels_db in enumerate(power_to_db(bands)):
            time = session.to_timestamp(start_s + index * _CHUNK_S)
            self._writer.add_spectrogram(self._sensor, time, _CHUNK_S / len(levels_db), session.rate_hz / 2, levels_db)
        self.level_db = round(float(power_to_db(bands[-1].sum() / bands.shape[1])), 1)
