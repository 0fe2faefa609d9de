"""Benchmarks of speed and quality, against peer libraries. Run them with `make bench DATA=directory`."""
