"""Predictors on slide codes or tile codes. A fitted head is a name and plain arrays."""
