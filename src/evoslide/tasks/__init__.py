"""Prediction endpoints, and the supervised statistics that they supply."""
