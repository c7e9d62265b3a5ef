"""Validation, translation and attribution. Nothing here does I/O or reads a clock."""
