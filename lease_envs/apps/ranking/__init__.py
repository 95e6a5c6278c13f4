"""`lease rank`: its flags, its tables and its page."""
