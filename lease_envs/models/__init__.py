"""The learned models. Each runs on NumPy arrays or on tensors; only training needs torch."""
