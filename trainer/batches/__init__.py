"""From a batch's id to the value that the model gets."""
