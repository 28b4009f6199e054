"""The `Extractor` interface, and the extractors that several tasks share."""
