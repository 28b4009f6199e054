"""Training and export of neural networks. Only `architecture`, `training` and `export` import torch."""
