"""Audio sources. Each gives capture sessions: contiguous runs of audio at one sample rate."""
