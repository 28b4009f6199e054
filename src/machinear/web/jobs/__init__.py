"""Background jobs: training, diagnosis, inspection, clustering and spectrum analysis."""
