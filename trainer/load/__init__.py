"""`shoal.load`, and the kinds of file that it reads."""
