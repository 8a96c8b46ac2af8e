"""What the trials of a search say: which parameters matter, how quickly it converged, and why a config won."""
