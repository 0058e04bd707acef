"""The contract of a stateful network: calling one, finding the lanes in its state, and checking it."""
