"""Datasets that stand on other datasets."""
