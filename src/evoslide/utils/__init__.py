"""Errors, caches, seeds, limits, workers and numerical helpers."""
