"""The user's own clouds, through SkyPilot. It pins an older click than ours, so it is installed apart."""
