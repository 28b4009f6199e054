import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from machinear.dsp.buffer import SampleBuffer, WindowBuffer
from machinear.dsp.pieces import PieceSplitter

SAMPLES = np.arange(100, dtype=np.float32)
BLOCKS = st.lists(st.integers(0, 100), max_size=10).map(lambda indices: np.split(SAMPLES, sorted(indices)))


def fill_buffer(blocks, drop_count):
    buffer = SampleBuffer()
    for block in blocks:
        buffer.append(block)
    buffer.drop_before(drop_count)
    return buffer


@given(BLOCKS, st.integers(0, 60), st.integers(-10, 90), st.integers(11, 40))
def test_read_range_returns_buffered_part(blocks, drop_count, offset, length):
    start = min(drop_count + offset, 90)

    samples = fill_buffer(blocks, drop_count).read_range(start, start + length)

    assert samples.tolist() == SAMPLES[max(drop_count, start) : start + length].tolist()


@given(BLOCKS, st.integers(0, 60))
def test_read_range_reflected_pads_both_ends(blocks, start):
    buffer = fill_buffer(blocks, start)

    assert buffer.read_range_reflected(start - 2, start + 3).tolist() == [start + n for n in (2, 1, 0, 1, 2)]
    assert buffer.read_range_reflected(97, 102).tolist() == [97, 98, 99, 98, 97]


@given(BLOCKS, st.integers(1, 30), st.integers(1, 40))
def test_windows_do_not_depend_on_block_sizes(blocks, size, hop):
    buffer = WindowBuffer(size, hop)

    windows = np.concatenate([buffer.push_samples(block) for block in blocks])

    assert windows.tolist() == [SAMPLES[start : start + size].tolist() for start in range(0, 101 - size, hop)]


@given(BLOCKS, st.integers(1, 250))
def test_pieces_cover_signal_and_last_is_at_least_half(blocks, size):
    pieces = list(PieceSplitter(size).split_blocks(blocks))

    assert np.concatenate(pieces).tolist() == SAMPLES.tolist()
    assert all(len(piece) == size for piece in pieces[:-1])
    assert len(pieces) == 1 or size / 2 <= len(pieces[-1]) < 1.5 * size


@pytest.mark.parametrize(
    ("length", "expected_sizes"),
    [(3, [3]), (10, [10]), (14, [14]), (15, [10, 5]), (24, [10, 14]), (30, [10, 10, 10])],
    ids=str,
)
def test_remainder_under_half_joins_previous_piece(length, expected_sizes):
    pieces = list(PieceSplitter(10).split_blocks(np.arange(length)[:, None]))

    assert [len(piece) for piece in pieces] == expected_sizes
    assert np.concatenate(pieces).tolist() == list(range(length))
