"""From frames, ids and streams of tokens to cells: each speaker's counts and sums. NumPy and Arrow, and no JAX."""
