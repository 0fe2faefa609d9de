"""File formats: bags of tile features, tables and the model container."""
