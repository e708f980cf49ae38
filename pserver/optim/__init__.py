"""Runs the optimizers of shoal.update_rules: compiles their kernels, and holds their options."""
