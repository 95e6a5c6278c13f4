"""Comparisons between segments: from files, from scripted teachers, and which to ask next."""
