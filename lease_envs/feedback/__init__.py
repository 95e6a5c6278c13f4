"""Comparisons between segments: their files, and scripted teachers."""
