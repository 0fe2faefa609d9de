"""Sheets of diagnoses, and their join with slide ids."""
