"""Markets outside the mesh: their prices, and the user's own clouds through SkyPilot.

SkyPilot pins an older version of click than ours, so it is installed separately.
"""
