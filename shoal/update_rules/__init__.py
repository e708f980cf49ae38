"""All that Shoal knows of each optimizer, a module for each: its options, its state, its kernels,
and what it allows on single rows. `rule` says what such a module gives, and `registry` lists them."""
