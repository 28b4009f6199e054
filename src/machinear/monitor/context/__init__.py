"""Live speed, state and running flags, read from machine controllers. Nothing is written to a controller."""
