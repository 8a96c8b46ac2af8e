"""Starts an embedded Ray, or joins a cluster."""
