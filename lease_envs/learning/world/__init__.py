"""The learned world: its dynamics, its ends, and the one step that everything takes in it."""
