"""Datasets that hold or load samples."""
