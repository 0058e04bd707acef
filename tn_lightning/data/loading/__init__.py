"""Loaders, iterators and their workers."""
