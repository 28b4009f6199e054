"""Training and evaluation, with one package for each kind of model."""
