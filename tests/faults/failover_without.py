"""Ways to break a server from outside, to show that the failover run notices."""

import math

from paramserver.app.standby.primary import Primary
from paramserver.app.standby.shipper import Shipper


def _replace(owner, name, function):
    assert callable(getattr(owner, name))
    setattr(owner, name, function)


def without_wait():
    """A primary answers before its standby has logged the write."""
    _replace(Shipper, "allows", lambda shipper, position: True)


def without_leases():
    """A primary answers reads without knowing that it is still the primary."""
    _replace(Primary, "_lease_until", lambda primary: math.inf)
    _replace(Primary, "stranded", lambda primary: None)


def without_fencing():
    """A primary that loses its standby goes on alone, without having swapped it out."""
    allows = Shipper.allows
    _replace(Shipper, "allows", lambda shipper, at: shipper.is_lost or allows(shipper, at))
    without_leases()


PATCHES = {"fencing": without_fencing, "leases": without_leases, "wait": without_wait}
