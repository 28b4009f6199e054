"""The model interface, the model file and batch prediction. Nothing here imports a training library."""
