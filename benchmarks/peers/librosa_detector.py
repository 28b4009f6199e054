"""What a user would write instead of a machinear detector: the Mahalanobis distance of log-mel statistics.

usage: librosa_detector.py train TABLE MODEL | predict MODEL TABLE OUTPUT
"""

import csv
import sys

import joblib
import librosa
import numpy as np
from sklearn.covariance import LedoitWolf


def extract_features(path):
    """Return the mean and the standard deviation of 128 mel bands, with the DCASE baseline's frames."""
    samples, rate_hz = librosa.load(path, sr=None)
    power = librosa.feature.melspectrogram(y=samples, sr=rate_hz, n_fft=1024, hop_length=512, n_mels=128)
    levels_db = librosa.power_to_db(power, top_db=None)
    return np.concatenate([levels_db.mean(axis=1), levels_db.std(axis=1)])


def extract_table_features(table_path):
    with open(table_path, newline="") as table_file:
        return np.array([extract_features(row["path"]) for row in csv.DictReader(table_file)])


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["train", table_path, model_path]:
            joblib.dump(LedoitWolf().fit(extract_table_features(table_path)), model_path)
        case ["predict", model_path, table_path, output_path]:
            scores = joblib.load(model_path).mahalanobis(extract_table_features(table_path))
            np.savetxt(output_path, scores, header="score", comments="")
        case _:
            sys.exit(__doc__)
