"""The file formats that hold tensors, apart from what a checkpoint keeps in them."""
