"""What a user would write instead of machinear: log-mel statistics of each second, and logistic regression.

usage: librosa_script.py train DIRECTORY | predict RECORDING_OR_DIRECTORY | score TABLE
"""

import csv
import sys
from pathlib import Path

import joblib
import librosa
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

FRAMES_PER_S = 45


def extract_features(path, start=0.0, duration=None):
    sound, rate_hz = librosa.load(path, sr=None, offset=start, duration=duration)
    bands = librosa.feature.melspectrogram(y=sound, sr=rate_hz, hop_length=rate_hz // FRAMES_PER_S, n_mels=64)
    length = min(FRAMES_PER_S, bands.shape[1])
    blocks = librosa.util.frame(np.log(bands + 1e-10), frame_length=length, hop_length=length)
    return np.r_[blocks.mean(axis=1), blocks.std(axis=1)].T


def make_classifier():
    return make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))


def cross_validate_table(table):
    from sklearn.metrics import balanced_accuracy_score
    from sklearn.model_selection import PredefinedSplit, cross_val_predict

    rows = list(csv.DictReader(table.read_text().splitlines()))
    spans = [(table.parent / row["path"], float(row["start"]), float(row["end"]) - float(row["start"])) for row in rows]
    truth = [row["label"] for row in rows]
    folds = PredefinedSplit([int(row["fold"]) for row in rows])
    features = np.array([extract_features(*span)[0] for span in spans])
    return balanced_accuracy_score(truth, cross_val_predict(make_classifier(), features, truth, cv=folds))


if __name__ == "__main__":
    command = sys.argv[1]
    source = Path(sys.argv[2])
    files = sorted(source.rglob("*.wav")) if source.is_dir() else [source]
    if command == "score":
        print(cross_validate_table(source))
    elif command == "train":
        features = [extract_features(file)[0] for file in files]
        joblib.dump(make_classifier().fit(features, [file.parent.name for file in files]), "librosa.joblib")
    else:
        predictions = joblib.load("librosa.joblib").predict(np.vstack([extract_features(file) for file in files]))
        np.savetxt("librosa.csv", predictions, "%s")
