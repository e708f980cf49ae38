"""The scripts that the tests' trainers and clients run."""
