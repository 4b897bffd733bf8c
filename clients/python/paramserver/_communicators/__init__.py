"""Ways for a training loop to talk to the server, all behind the same calls."""

from .background import Background
from .base import Communicator, Parameters
from .geo import Geo
from .stepwise import Stepwise
from .team import Team

__all__ = ["Background", "Communicator", "Geo", "Parameters", "Stepwise", "Team"]
