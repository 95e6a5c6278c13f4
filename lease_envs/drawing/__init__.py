"""Pictures of robots, made without OpenGL."""
