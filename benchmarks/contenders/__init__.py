"""Each module is one parameter server, run as a process that times steps on command."""
