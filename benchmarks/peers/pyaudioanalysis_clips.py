"""pyAudioAnalysis's mid-term features and RBF SVM on clips. Runs in the peer's own environment.

usage: pyaudioanalysis_clips.py CLIPS.npz   (samples, rate, label, fold); prints the balanced accuracy
"""

import sys

import numpy as np
from pyAudioAnalysis.MidTermFeatures import mid_feature_extraction
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

clips = np.load(sys.argv[1])
rate = int(clips["rate"])
truth = clips["label"]
window = round(0.05 * rate)
features = [mid_feature_extraction(clip, rate, rate, rate, window, window)[0].mean(axis=1) for clip in clips["samples"]]
classifier = make_pipeline(StandardScaler(), SVC(gamma="auto"))
print(balanced_accuracy_score(truth, cross_val_predict(classifier, features, truth, cv=PredefinedSplit(clips["fold"]))))
