"""The model, and its predictions, neighbours and tile evidence for new slides."""
