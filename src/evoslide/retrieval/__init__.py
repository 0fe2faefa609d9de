"""The archive of cases, and exact search."""
