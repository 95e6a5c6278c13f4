"""What each channel is for: as the user states it, and as the logs show it."""
