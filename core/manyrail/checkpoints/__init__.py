"""From the hub or a folder to a model description and named tensors."""
