"""Event detection and classification: the `segmenter` task."""
