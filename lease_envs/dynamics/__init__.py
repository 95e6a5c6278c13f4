"""The learned world model: its transition ensemble, its termination rule and its one step."""
