"""Networks that map tiles to feature vectors, and the runtimes that execute them."""
