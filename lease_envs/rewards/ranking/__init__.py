"""Scoring whole episodes from a few labels. It needs no transition model."""
