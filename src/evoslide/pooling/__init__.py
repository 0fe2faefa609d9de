"""From a slide's tiles to one vector, as a weighted mean."""
