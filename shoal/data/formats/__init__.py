"""The file formats, a module for each. `registry` lists them, and `scan` says what each must do."""
