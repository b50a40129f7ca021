"""Where a draw gets its key: a seed, Generators, or torch's CPU generator."""
