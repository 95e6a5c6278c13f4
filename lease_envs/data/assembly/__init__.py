"""The one pass from a reader's columns to validated episodes. `assemble` lists its stages."""
