"""Strategies: which configs to try next."""
