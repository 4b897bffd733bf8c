"""A real nginx in front of a server, with its defaults: it strips the prefix /ps."""

import grp
import os
import pwd
import socket
import subprocess
from contextlib import contextmanager

from paramserver.transport.processes import free_port

from .helpers import needs_program, until

_TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@contextmanager
def behind_nginx(url, folder, directives=""):
    """The server's URL through the proxy."""
    port = free_port()
    (folder / "nginx.conf").write_text(f"""
        user {pwd.getpwuid(os.getuid()).pw_name} {grp.getgrgid(os.getgid()).gr_name};
        daemon off;
        master_process off;
        pid {folder}/nginx.pid;
        events {{}}
        http {{
            access_log off;
            {" ".join(f"{each}_temp_path {folder}/{each};" for each in _TEMPORARY)}
            server {{
                listen 127.0.0.1:{port};
                location /ps/ {{ proxy_pass {url}/; {directives} }}
                location / {{ return 404; }}
            }}
        }}""")

    def is_listening():
        assert process.poll() is None, (folder / "error.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    options = ["-p", folder, "-c", folder / "nginx.conf", "-e", folder / "error.log"]
    with subprocess.Popen([needs_program("nginx"), *options]) as process:
        try:
            until(is_listening)
            yield f"http://127.0.0.1:{port}/ps"
        finally:
            process.kill()
