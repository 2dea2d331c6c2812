"""Leases as pods. One pod lasts from the award to the end, so the GPUs that were challenged are the job's.

Its first container runs `prelude.py` from meshpeer's image. The second is the buyer's image, with `warden.py`
as its first process. The provider holds each lease's folder, and talks to both as `talk.py` describes.
"""
