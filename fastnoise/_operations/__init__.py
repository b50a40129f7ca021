"""One file for each family of draws: its public functions, checks and constants."""
