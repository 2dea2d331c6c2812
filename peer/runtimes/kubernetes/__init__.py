"""Leases as pods. One pod lasts from the award to the end, so the GPUs that were challenged are the job's.

Its first container runs `init_container.py` from meshpeer's image. Then two run side by side: the buyer's
image, with `pod_agent.py` as its first process, and `file_server.py`, which outlives it. The provider holds
each lease's folder, and talks to all three as `pod_rpc.py` describes.
"""
