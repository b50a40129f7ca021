"""`python -m fastnoise run` puts this folder on PYTHONPATH, so keep other modules out of it."""
