"""The classifier. Inference uses `features`, `heads`, `novelty`, `model` and `checked_model` only."""
