"""The regressor. Inference uses `features`, `heads` and `model` only."""
