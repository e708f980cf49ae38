"""How tensors are cut into blocks and tables into rows, and the kernels that all roles share."""
