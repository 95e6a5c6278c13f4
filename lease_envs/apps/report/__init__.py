"""`lease report`: one HTML page on what a build learned."""
