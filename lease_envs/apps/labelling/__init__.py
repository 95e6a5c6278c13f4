"""`lease label`: a local page on which a person compares clips."""
