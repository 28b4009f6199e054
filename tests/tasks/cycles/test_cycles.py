import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import grey_opening

import machinear
from machinear import Audio, InputError, InputWarning, Segment
from machinear.io.recordings import Reader, encode
from machinear.simulate.bay import robot_cell
from machinear.tasks.cycles.alignment import Decoder, Hmm, estimate_background
from machinear.tasks.cycles.estimator import CycleDetector
from machinear.tasks.cycles.task import Cycles

RATE_HZ = 4000
NOISE_RMS = 0.003
GAP_S = 0.3
# Each step is a tone that glides between two frequencies: start in Hz, end in Hz, and duration in seconds.
STEPS = {"A": (300, 500, 0.3), "B": (900, 700, 0.8), "C": (1300, 1600, 0.4), "D": (600, 1100, 0.5)}
RELEASED = Path(__file__).parents[2] / "released" / "3"


def synthesize_cycles(cycles, seed=0, gap_s=GAP_S, wait_s=(0.8, 1.4)):
    """Return the sound of `cycles`, and each one's span.

    A cycle is a string of steps. A lower-case step is 20% slower, ``!`` adds a squeal to the next step, ``-`` is a
    stall of 1 s, and ``_`` a stop of 40 s.
    """
    rng = np.random.default_rng(seed)
    parts = []
    spans = []
    for cycle in cycles:
        parts.append(np.zeros(round(rng.uniform(*wait_s) * RATE_HZ)))
        start_s = sum(map(len, parts)) / RATE_HZ
        for previous, symbol in zip(" " + cycle, cycle):
            if symbol in "-_":
                parts.append(np.zeros(RATE_HZ if symbol == "-" else 40 * RATE_HZ))
            elif symbol != "!":
                start_hz, end_hz, duration_s = STEPS[symbol.upper()]
                sample_count = round(duration_s * (1.2 if symbol.islower() else rng.uniform(0.99, 1.01)) * RATE_HZ)
                samples = np.sin(2 * np.pi * np.cumsum(np.linspace(start_hz, end_hz, sample_count)) / RATE_HZ)
                if previous == "!":
                    samples += 0.5 * np.sin(2 * np.pi * 1800 * np.arange(sample_count) / RATE_HZ)
                parts.append(0.02 * samples * 10 ** (rng.uniform(-1, 1) / 20))
                parts.append(np.zeros(round(gap_s * rng.uniform(0.95, 1.05) * RATE_HZ)))
        spans.append((start_s, sum(map(len, parts[:-1])) / RATE_HZ))
    samples = np.concatenate([*parts, np.zeros(RATE_HZ)])
    return Audio(samples + rng.normal(0, NOISE_RMS, len(samples)), RATE_HZ), spans


def train_model(inputs, labels=None):
    task = Cycles(jobs=1)
    return task.train(task.load(inputs, labels))


def get_labels(rows):
    return [row["label"] for row in rows]


@pytest.fixture(scope="module")
def healthy():
    return synthesize_cycles(["ABCD"] * 28)


@pytest.fixture(scope="module")
def model(healthy):
    return train_model(healthy[0])


@pytest.fixture(scope="module")
def shift():
    return synthesize_cycles(["ABCD", "ABD", "ABCD", "AB-CD", "AB_", "ABCD", "ACBD", "ABCD"] * 2, seed=1)[0]


@given(st.integers(1, 12), st.integers(0, 1000))
def test_background_matches_scipy_opening(half_window, seed):
    power = np.random.default_rng(seed).uniform(1, 2, (40, 3))
    window = 2 * half_window + 1

    expected = grey_opening(np.pad(power, ((window, window), (0, 0))), size=(window, 1))[window:-window]

    assert np.array_equal(estimate_background(power, window), expected)


@pytest.mark.parametrize("seed", range(3))
def test_decoder_matches_exhaustive_search(seed):
    hmm = Hmm([np.ones((3, 1))], np.ones(1))
    states = [0, 3, 4, 5]
    costs = np.full((6, 6), np.inf, np.float32)
    costs[:, states] = np.random.default_rng(seed).uniform(0, 6, (6, 4))
    jump_cost = 4.0
    transitions = {(0, 0): 0, (5, 0): 0, (0, 3): 3, (5, 3): 3, (3, 4): 0, (4, 5): 0, (3, 5): 0.35}
    transitions |= {(state, state): 0.35 for state in (3, 4, 5)}

    def compute_path_cost(path):
        jumps = [transitions.get(pair, jump_cost if pair[1] else jump_cost / 2) for pair in zip(path, path[1:])]  # noqa: RUF007
        return costs[range(6), path].sum() + sum(jumps)

    decoder = Decoder(hmm, jump_cost)
    decoder.feed(costs[:2])
    decoder.trace()
    decoder.feed(costs[2:])

    expected = min(map(compute_path_cost, product(states, repeat=6)))
    assert compute_path_cost(decoder.trace().tolist()) == pytest.approx(expected, abs=1e-4)


def test_training_finds_steps_and_cycle_time(model):
    [program] = model.card()["programs"]

    assert [step["end_s"] - step["start_s"] for step in program["steps"]] == pytest.approx(
        [duration_s for _, _, duration_s in STEPS.values()], abs=0.07
    )
    assert model.cycle_time_s == pytest.approx(2 + 4 * GAP_S + 1.1, abs=0.15)
    assert model.metadata["cycles"] == [28]


def test_healthy_cycles_are_normal_and_timed(model):
    audio, spans = synthesize_cycles(["ABCD"] * 12, seed=2, wait_s=(0.3, 15))

    rows = model.predict(audio)

    assert get_labels(rows) == ["normal"] * 12
    assert np.array([(row["start"], row["end"]) for row in rows]) == pytest.approx(np.array(spans), abs=0.06)


FAULTS = {
    "missing": ("ABD", "missing", "step 3 missing"),
    "first-missing": ("BCD", "missing", "step 1 missing"),
    "last-missing": ("ABC", "missing", "step 4 missing"),
    "aborted": ("AB", "missing", "step 3 and step 4 missing"),
    "stopped": ("AB_", "missing", "step 3 and step 4 missing"),
    "repeated": ("ABCCD", "extra", "step 3 repeated"),
    "first-repeated": ("AABCD", "extra", "step 1 repeated"),
    "last-repeated": ("ABCDD", "extra", "step 4 repeated"),
    "swapped": ("ACBD", "order", "step 2 came after step 3"),
    "first-swapped": ("BACD", "order", "step 1 came after step 2"),
    "last-swapped": ("ABDC", "order", "step 3 came after step 4"),
    "stalled": ("ABC---D", "delay", "waited 3 s before step 4"),
    "slower": ("AbCD", "duration", "% longer"),
    "squeal": ("A!BCD", "sound", "dB at 1.8 kHz"),
}


@pytest.mark.parametrize(("cycle", "cause", "change"), FAULTS.values(), ids=FAULTS)
def test_fault_is_named_and_next_cycle_is_normal(model, cycle, cause, change):
    rows = model.predict(synthesize_cycles(["ABCD", "ABCD", cycle, "ABCD", "ABCD"], seed=3)[0])

    assert get_labels(rows) == ["normal", "normal", "anomalous", "normal", "normal"]
    assert rows[2]["cause"] == cause
    assert change in rows[2]["change"]
    assert rows[2]["score"] > 1


@pytest.mark.parametrize("cut_s", [0.1, 0.45, 1.0, 1.6, 2.3, 2.8])
def test_cycles_cut_off_at_either_end_give_no_row(model, cut_s):
    audio, spans = synthesize_cycles(["ABCD"] * 4, seed=4)
    samples = audio.samples[round((spans[0][0] + cut_s) * RATE_HZ) : round((spans[-1][0] + cut_s) * RATE_HZ)]

    assert get_labels(model.predict(Audio(samples, RATE_HZ))) == ["normal"] * 2


def test_cycle_that_resumes_after_long_stop_is_reported_once(model):
    rows = model.predict(synthesize_cycles(["ABCD", "AB_CD", "ABCD"], seed=5)[0])

    assert get_labels(rows) == ["normal", "anomalous", "normal"]


@pytest.mark.parametrize(
    ("gain_db", "noise_gain"), [(4, 1), (-4, 1), (0, 2.5)], ids=["louder", "quieter", "louder-background"]
)
def test_moderate_change_of_gain_or_background_is_normal(model, gain_db, noise_gain):
    samples = synthesize_cycles(["ABCD"] * 6, seed=6)[0].samples * 10 ** (gain_db / 20)
    samples += np.random.default_rng(0).normal(0, NOISE_RMS * (noise_gain**2 - 1) ** 0.5, len(samples))

    assert get_labels(model.predict(Audio(samples, RATE_HZ))) == ["normal"] * 6


@pytest.mark.parametrize(
    ("noise_rms", "expected"),
    [(NOISE_RMS, set()), (0, {"no signal"}), (0.3, {"other sound"})],
    ids=["idle", "dead", "masked"],
)
def test_sound_without_cycles_is_unknown_unless_idle(model, noise_rms, expected):
    rows = model.predict(Audio(np.random.default_rng(0).normal(0, noise_rms, 30 * RATE_HZ), RATE_HZ))

    assert {row["cause"] for row in rows} == expected
    assert set(get_labels(rows)) <= {"unknown"}


def test_dropout_within_cycle_is_unknown(model):
    audio, spans = synthesize_cycles(["ABCD"] * 3, seed=7)
    samples = audio.samples.copy()
    samples[round((spans[1][0] + 0.5) * RATE_HZ) : round((spans[1][0] + 1.5) * RATE_HZ)] = 0

    rows = model.predict(Audio(samples, RATE_HZ))

    assert [(row["label"], row["cause"]) for row in rows] == [("normal", ""), ("unknown", "no signal"), ("normal", "")]


@pytest.mark.parametrize("block_size", [997, 50_000])
def test_stream_matches_file_for_cycles_and_steps(model, shift, block_size):
    stream = model.stream(RATE_HZ, live=True)
    rows = []
    steps = []
    for start in range(0, len(shift.samples), block_size):
        rows += stream.push(shift.samples[start : start + block_size])
        steps += stream.pop_steps()
    rows += stream.finish()
    steps += stream.pop_steps()

    assert [{"path": None} | row for row in rows] == model.predict(shift)
    assert [{"path": None} | row for row in steps] == model.select_table("steps").predict(shift)


def test_chunks_match_whole_recording(model, shift):
    edges = [*range(0, len(shift.samples), 17 * RATE_HZ), None]

    with Reader(shift) as reader:
        rows = [row for index in range(len(edges) - 1) for row in model.iter_rows_between(reader, *edges[index:][:2])]

    assert rows == model.predict(shift)


def test_complete_cycle_is_reported_within_stated_delay(model, healthy):
    stream = model.stream(RATE_HZ)
    delays_s = []
    for index, block in enumerate(np.split(healthy[0].samples[: 60 * RATE_HZ], 600), 1):
        delays_s += [index / 10 - row["end"] for row in stream.push(block)]

    assert len(delays_s) > 8
    assert max(delays_s) <= model.delay_s


@pytest.mark.parametrize("cycle", ["ABCD", "AB", "_"], ids=["normal", "aborted", "idle"])
def test_retained_frames_are_bounded(model, cycle):
    stream = model.stream(RATE_HZ)
    samples = synthesize_cycles([cycle] * 3)[0].samples

    for _ in range(1 + 150 * RATE_HZ // len(samples)):
        stream.push(samples)

    assert len(samples) * (1 + 150 * RATE_HZ // len(samples)) / RATE_HZ - stream.reported_s < model.max_span_s


def test_other_sample_rate_gives_same_labels(model, shift):
    resampled = np.fft.irfft(np.fft.rfft(shift.samples), 3 * len(shift.samples)) * 3

    assert get_labels(model.predict(Audio(resampled, 3 * RATE_HZ))) == get_labels(model.predict(shift))


def test_steps_without_gaps_or_waits_are_learned():
    options = {"gap_s": 0, "wait_s": (0, 0)}
    model = train_model(synthesize_cycles(["ABCD"] * 30, **options)[0])

    rows = model.predict(synthesize_cycles(["ABCD"] * 4 + ["ABD"] + ["ABCD"] * 4, seed=1, **options)[0])

    assert model.cycle_time_s == pytest.approx(2, abs=0.05)
    assert [row["cause"] for row in rows if row["label"] != "normal"] == ["missing"]


@pytest.mark.filterwarnings("ignore:One program has only")
def test_programs_that_share_steps_are_distinguished():
    programs = np.random.default_rng(0).permutation(["ABCD"] * 18 + ["DBAC"] * 14).tolist()
    model = train_model(synthesize_cycles(programs)[0])

    rows = model.predict(synthesize_cycles(["DBAC", "ABCD", "ABCD", "DAC", "DBAC"], seed=1)[0])

    assert [row["program"] for row in rows] == [2, 1, 1, 2, 2]
    assert [row["change"] for row in rows] == ["", "", "", "program 2 step 2 missing", ""]


def test_cycle_far_shorter_than_recording_is_not_learned_as_a_multiple():
    model = train_model(synthesize_cycles(["AC"] * 900, gap_s=0.1, wait_s=(0.3, 0.4))[0])

    assert model.cycle_time_s == pytest.approx(1.25, abs=0.05)


def test_faulty_training_cycle_is_left_out():
    with pytest.warns(InputWarning, match="Left out 2 cycles"):
        model = train_model(synthesize_cycles(["ABCD"] * 13 + ["ABD", "ABCD", "ACBD"] + ["ABCD"] * 13)[0])

    assert get_labels(model.predict(synthesize_cycles(["ABCD", "ABD", "ABCD"], seed=1)[0]))[1] == "anomalous"


def test_recordings_of_one_cycle_each_are_learned():
    model = train_model([synthesize_cycles(["ABCD"], seed=seed)[0] for seed in range(26)])

    assert len(model.step_names) == 4
    assert model.predict(synthesize_cycles(["ABD"], seed=99)[0])[0]["change"] == "step 3 missing"


def test_labels_in_one_cycle_name_the_steps(healthy):
    audio, spans = healthy
    start_s = spans[3][0]
    labels = [Segment(start_s, start_s + 0.3, "clamp"), Segment(start_s + 0.6, start_s + 1.4, "drill")]

    assert train_model(audio, [labels]).step_names == ("clamp", "drill", "step 3", "step 4")


def make_random_steps():
    rng = np.random.default_rng(0)
    return synthesize_cycles(rng.choice(list("ABCDabcd"), 60).tolist(), wait_s=(0, 1))[0].samples


@pytest.mark.parametrize(
    ("make_samples", "reason"),
    [
        (lambda: np.random.default_rng(0).normal(0, 0.01, 40 * RATE_HZ), "no pattern of sound repeats"),
        (make_random_steps, "no fixed order"),
        (lambda: synthesize_cycles(["ABCD"] * 3)[0].samples, "No cycle was found"),
        (lambda: np.random.default_rng(0).normal(0, 0.01, RATE_HZ), "too short"),
        (lambda: np.zeros(40 * RATE_HZ), "silent"),
    ],
    ids=["steady", "random-order", "three-cycles", "one-second", "silence"],
)
def test_sound_without_cycle_is_refused_with_reason(make_samples, reason):
    with pytest.raises(InputError, match=reason):
        train_model(Audio(make_samples(), RATE_HZ))


def test_estimator_follows_outlier_conventions(model):
    recordings = [synthesize_cycles(["ABCD", cycle], seed=8)[0] for cycle in ("ABCD", "ABD")]
    estimator = CycleDetector()
    estimator.model_ = model

    assert estimator.predict(recordings).tolist() == [1, -1]
    assert (estimator.decision_function(recordings) < 0).tolist() == [False, True]
    assert estimator.score(recordings, [1, -1]) == 1
    assert len(estimator.predict_cycles(recordings)) == 4
    assert len(estimator.predict_steps(recordings)) == 15


def test_cli_trains_and_reports_the_learned_cycle(cli, healthy):
    encode("healthy.wav", healthy[0])

    result = cli("train", "cycle", "healthy.wav", "-o", "cell.ear", "--report", "learned.html")

    assert result.code == 0
    assert "Learned 1 program from 28 cycles" in result.out
    assert "The learned cycle" in Path("learned.html").read_text()


def test_cli_report_shows_anomalous_cycle_with_sound(cli, model):
    model.save("cell.ear")
    encode("shift.wav", synthesize_cycles(["ABCD", "ABD", "ABCD"], seed=9)[0])

    result = cli("predict", "cell.ear", "shift.wav", "-o", "cycles.csv", "--report", "shift.html")

    page = Path("shift.html").read_text()
    assert result.code == 0
    assert get_labels(machinear.read_table("cycles.csv")) == ["normal", "anomalous", "normal"]
    assert "step 3 missing" in page
    assert page.count("<audio") == 1


def test_cli_steps_table_lets_trend_find_the_worn_step(cli, model):
    model.save("cell.ear")
    encode("shift.wav", synthesize_cycles(["ABCD"] * 20 + ["A!BCD"] * 12, seed=10)[0])

    cli("predict", "cell.ear", "shift.wav", "--steps", "-o", "steps.csv", "--report", "steps.html")
    summary = machinear.trend("steps.csv", baseline=16).summary()

    assert [line["series"] for line in summary if line["status"] == "alarm"] == ["step 2"]
    assert {line["rows"] for line in summary} == {32}


def test_cli_evaluates_saved_model_on_labelled_recordings(cli, model):
    model.save("cell.ear")
    for seed, (directory, cycle) in enumerate([("normal", "ABCD"), ("fault", "ABD")] * 2):
        Path("test", directory).mkdir(parents=True, exist_ok=True)
        encode(f"test/{directory}/{seed}.wav", synthesize_cycles(["ABCD", cycle], seed=seed)[0])

    result = cli("evaluate", "cell.ear", "test", "--json", "--report", "scores.html")

    [figures] = json.loads(result.out)["recipes"]
    assert (figures["caught"], figures["false_alarms"], figures["auc"]) == (1, 0, 1)


def test_cross_validation_honours_fold_column(tmp_path):
    rows = []
    for fold in "ab":
        encode(tmp_path / f"{fold}.wav", synthesize_cycles(["ABCD"] * 12, seed=ord(fold))[0])
        rows.append({"path": tmp_path / f"{fold}.wav", "fold": fold})
    task = Cycles(jobs=1)

    evaluation = task.cross_validate(task.load(rows))

    assert [row["fold"] for row in evaluation.rows] == ["a"] * 12 + ["b"] * 12
    assert evaluation.figures["false_alarms"] == 0


def test_released_model_gives_its_recorded_rows():
    expected = json.loads((RELEASED / "cycle.json").read_text())

    rows = machinear.load(RELEASED / "cycle.ear").predict(synthesize_cycles(expected["cycles"], seed=11)[0])

    assert len(rows) == len(expected["rows"]) > 0
    for row, expected_row in zip(rows, expected["rows"]):
        assert row == {
            key: pytest.approx(value, rel=0.02) if isinstance(value, float) else value
            for key, value in expected_row.items()
        }


def test_simulated_cell_applies_each_fault_to_middle_move():
    faults = {0: "missing", 1: "extra", 2: "order"}

    scene = robot_cell(4, faults=faults, program=("y4", "x6", "y3"))

    assert " ".join(move.kind for move in scene.moves) == "y4 y3 y4 x6 x6 y3 y4 y3 x6 y4 x6 y3"
    assert [cycle.label for cycle in scene.cycles] == [*faults.values(), "normal"]
