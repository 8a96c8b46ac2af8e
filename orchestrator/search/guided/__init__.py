"""The model-guided strategy: Bayesian optimisation across geometries."""
