"""Each module is one parameter server, run as a process that times steps or saves."""
