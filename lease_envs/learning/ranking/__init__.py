"""Ranking whole episodes from a few labels. It needs no model of the world."""
