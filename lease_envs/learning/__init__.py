"""Arrays in, models out. Each model runs on NumPy or on tensors; only training needs torch."""
