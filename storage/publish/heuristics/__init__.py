"""Rules that predict a config for a geometry that nobody tuned."""
