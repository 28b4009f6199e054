"""Print the whisper-tiny transcript of each 16 kHz clip of a .npy file, as JSON."""

import json
import sys

import numpy as np
from transformers import WhisperForConditionalGeneration, WhisperProcessor, logging

logging.set_verbosity_error()
logging.disable_progress_bar()
processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
inputs = processor(
    [0.1 * clip / clip.std() for clip in np.load(sys.argv[1])], sampling_rate=16_000, return_tensors="pt"
)
# Without min_new_tokens, it stops after a word or two on degraded speech.
tokens = model.generate(inputs.input_features, language="en", task="transcribe", min_new_tokens=40, max_new_tokens=70)
print(json.dumps(processor.batch_decode(tokens, skip_special_tokens=True)))
