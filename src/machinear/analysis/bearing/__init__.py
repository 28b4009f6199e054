"""Rolling-bearing diagnosis by envelope analysis."""
