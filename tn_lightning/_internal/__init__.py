"""Helpers that the subpackages share. Nothing here is public."""
