"""Adapters for other libraries. Each module imports its library; none is loaded by default."""
