"""Replaying a network's passes from CUDA graphs."""
