"""People's demonstrations: ranking them, watching their video and cloning them."""
