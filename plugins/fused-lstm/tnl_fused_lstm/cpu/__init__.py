"""The CPU's passes over a layer or a scan, on Numba."""
