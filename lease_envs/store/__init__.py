"""Where builds are kept, and in what form."""
