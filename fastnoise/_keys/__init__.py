"""Where a draw gets its key: a seed, Generators, or one of torch's generators."""
