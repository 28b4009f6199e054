"""The minimum work for any tool: decode a recording, and take its spectrogram once, on one core.

usage: floor.py RECORDING
"""

import sys

import av
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

FRAME_SIZE = 2048
WINDOW = np.hanning(FRAME_SIZE).astype(np.float32)


def transform(samples):
    """Take the power spectrum of Hann frames that overlap by half, in blocks that fit the CPU cache."""
    for start in range(0, len(samples) - FRAME_SIZE, 1 << 16):
        frames = sliding_window_view(samples[start : start + (1 << 16) + FRAME_SIZE - 1], FRAME_SIZE)[
            :: FRAME_SIZE // 2
        ]
        np.square(np.abs(np.fft.rfft(frames * WINDOW, norm="forward")))


def decode_and_transform(path):
    fifo = av.AudioFifo()
    with av.open(str(path), container_options={"max_size": "65536", "max_probe_packets": "1"}) as container:
        for frame in container.decode(audio=0):
            frame.pts = None
            fifo.write(frame)
            if fifo.samples >= 1 << 16:
                transform(fifo.read().to_ndarray()[0].astype(np.float32))


if __name__ == "__main__":
    decode_and_transform(sys.argv[1])
