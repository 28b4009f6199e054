"""How much speech a recogniser recovers from an alarm's clip, and how much of a fault remains in it."""

import json
import re
import shutil
import subprocess
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from scipy import signal

import machinear
from benchmarks.common import PEER_PYTHON, print_table
from machinear.dsp.privacy import remove_speech
from machinear.simulate.bearing import ORDERS

RATE_HZ = 16_000
SAMPLE_COUNT = 15 * RATE_HZ
MACHINE_GAINS = {"speech alone": 0.0, "10 dB over the machine": 10**-0.5, "as loud as the machine": 1.0}
SENTENCES = (
    "Night shift went home early on Friday. Please keep that from our manager. My bank number ends with seven. "
    "Next month, my brother starts another job, because pay here stays low. Her doctor says she needs more rest."
)


def transcribe(clips):
    """Return the counts of the words that whisper-tiny recognises in each clip."""
    np.save("clips.npy", np.array(clips, np.float32))
    script = Path(__file__).with_name("peers") / "whisper_words.py"
    texts = json.loads(subprocess.run([PEER_PYTHON, script, "clips.npy"], check=True, stdout=subprocess.PIPE).stdout)
    return [Counter(re.findall(r"\w+", text.lower())) for text in texts]


def compute_recall(references, transcripts):
    matched_count = sum((reference & transcript).total() for reference, transcript in zip(references, transcripts))
    return matched_count / sum(reference.total() for reference in references)


def iter_recall_rows(name, voices, machines):
    """Yield the word recall before and after resynthesis, for each ratio of speech to machine sound."""
    mixes = [voice + gain * machine for gain in MACHINE_GAINS.values() for voice, machine in zip(voices, machines)]
    transcripts = transcribe(
        [*mixes, *(remove_speech(mix, RATE_HZ, seed) for seed, mix in enumerate(mixes)), *machines]
    )
    groups = [transcripts[start : start + len(voices)] for start in range(0, len(transcripts), len(voices))]
    references = groups[0]
    word_count = sum(reference.total() for reference in references)
    for mix_name, original, stored in zip(MACHINE_GAINS, groups, groups[len(MACHINE_GAINS) :]):
        yield [name, word_count, mix_name, compute_recall(references, original), compute_recall(references, stored)]
    yield [name, word_count, "no speech (chance)", compute_recall(references, groups[-1]), ""]


def join_to_unit_rms(parts):
    """Return `SAMPLE_COUNT` samples at `RATE_HZ` from a sequence of `Audio`."""
    resampled = [signal.resample_poly(audio.samples, RATE_HZ, audio.rate_hz) for audio in parts]
    samples = np.resize(np.concatenate(resampled), SAMPLE_COUNT)
    return samples / samples.std()


def synthesize_speech():
    """Return sentences in a synthetic voice, whose steady pitch most resembles a machine's tones."""
    subprocess.run(["espeak-ng", "-v", "en-us", "-w", "speech.wav", SENTENCES], check=True)
    return join_to_unit_rms([machinear.read("speech.wav")])


def read_machine(data, name):
    rows = machinear.read_table(data / "healthy" / name / "train.csv")[:30]
    return join_to_unit_rms(machinear.read(row["path"], row["start"], row["end"]) for row in rows)


def filter_octave(samples, hz=3000):
    return signal.sosfilt(signal.butter(6, [hz / 2**0.5, hz * 2**0.5], "band", fs=RATE_HZ, output="sos"), samples)


def measure_line_height_db(samples, hz, radius_hz, frame_s):
    """Return the level of the spectrum at `hz` above its median within `radius_hz`."""
    bins_hz, power = signal.welch(samples, RATE_HZ, nperseg=round(frame_s * RATE_HZ))
    distances_hz = np.abs(bins_hz - hz)
    return 10 * np.log10(power[distances_hz <= 1 / frame_s].max() / np.median(power[distances_hz < radius_hz]))


def synthesize_faults(machine):
    """Yield the name, samples and measuring function of faults about as strong as the machine is in their band."""
    times_s = np.arange(SAMPLE_COUNT) / RATE_HZ
    noise = np.random.default_rng(0).standard_normal(SAMPLE_COUNT)
    rms = filter_octave(machine).std()
    squeal = np.sin(2 * np.pi * 3111 * times_s)
    yield "squeal: its line over the floor", 0.8 * rms * squeal, lambda x: measure_line_height_db(x, 3111, 200, 0.25)
    hiss = filter_octave(noise)
    yield "hiss: its octave's rise", 2 * rms * hiss / hiss.std(), lambda x: 20 * np.log10(filter_octave(x).std() / rms)
    knocks = filter_octave(noise * np.exp(-(times_s % (1 / 13)) / 0.003))
    yield (
        "knocks: their line in the envelope",
        rms * knocks / knocks.std(),
        lambda x: measure_line_height_db(np.abs(signal.hilbert(filter_octave(x))), 13, 6, 2),
    )


def run(data: Path, scratch: Path) -> None:
    recorded = machinear.read(data / "voices.flac").samples[: 3 * SAMPLE_COUNT]
    voices = [voice / voice.std() for voice in recorded.reshape(3, SAMPLE_COUNT)]
    machines = [read_machine(data, name) for name in ("lathe", "laser", "drone")]

    if PEER_PYTHON.exists() and shutil.which("espeak-ng"):
        rows = [*iter_recall_rows("people", voices, machines)]
        rows += iter_recall_rows("espeak-ng", [synthesize_speech()] * 3, machines)
        title = "Fraction of the words that whisper-tiny recognises in the clean speech"
        print_table(title, ["Voices", "Words", "Sound", "As recorded", "As stored"], rows)
    else:
        print("\nThe check with a speech recogniser needs espeak-ng and the peers' environment: run `make bench`.")

    levels_db = defaultdict(list)
    for voice, machine in zip(voices, machines):
        for name, fault, measure_db in synthesize_faults(machine):
            for speech, mix in {"none": machine + fault, "+10 dB": machine + fault + 10**0.5 * voice}.items():
                levels_db[name, speech].append([measure_db(mix), measure_db(remove_speech(mix, RATE_HZ, 0))])
    rows = [[*key, *(f"{db:.1f}" for db in np.mean(pairs, axis=0))] for key, pairs in levels_db.items()]
    print_table("Synthetic faults in three real machines, in dB", ["Fault", "Speech", "As recorded", "As stored"], rows)

    is_correct = []
    for record in machinear.read_table(data / "clips" / "bearing" / "records.csv"):
        original = machinear.read(record["path"])
        stored = machinear.Audio(remove_speech(original.samples, original.rate_hz, 0), original.rate_hz)
        results = [machinear.bearing(audio, rpm=record["rpm"], orders=ORDERS) for audio in (original, stored)]
        is_correct.append([result.fault == record["label"] for result in results])
    title = f"Of {len(is_correct)} real bearing records, those named correctly"
    print_table(title, ["As recorded", "As stored"], [np.sum(is_correct, axis=0)])
