"""Feature extraction: from a slide to a bag of tile features."""
