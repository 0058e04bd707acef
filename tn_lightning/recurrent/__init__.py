"""Truncated BPTT, and what comes after it. The modules here hold public classes; the folders, their parts.

`datamodule` (with `loading/`) makes chunks, `engine` trains on them through `carry`, and `stateful/` says
what a network must be. `layers/` has networks' parts, and `streams/` and `export/` serve a trained one.
"""
