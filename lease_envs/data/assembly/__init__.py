"""The one pass from a reader's columns to checked episodes. `assemble` lists its stages."""
