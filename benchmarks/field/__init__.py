"""The user's whole job, with defaults, on logs that the library was not shaped by."""
