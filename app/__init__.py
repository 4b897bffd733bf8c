"""The server. It installs as `paramserver.app`."""
