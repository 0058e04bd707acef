"""The compiled code. It works on addresses that `tnl_fused_lstm.cpu` has checked.

An address here counts floats, not bytes, so that `address + n` is the n-th float after `address`.
"""
