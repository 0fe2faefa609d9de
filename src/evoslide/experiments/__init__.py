"""The two papers' experiments, as trials that can run anywhere and in any order."""
