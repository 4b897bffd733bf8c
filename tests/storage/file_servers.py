"""Real FTP and SFTP servers.

python -m tests.storage.file_servers PROTOCOL PORT FOLDER [read-only]
"""

import asyncio
import logging
import sys

USER, PASSWORD = "trainer", "hunter2"


def ftp(port, folder, read_only=False):
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.servers import FTPServer

    logging.basicConfig(level=logging.ERROR)
    FTPHandler.authorizer = DummyAuthorizer()
    FTPHandler.authorizer.add_user(USER, PASSWORD, folder, "elr" if read_only else "elradfmw")
    server = FTPServer(("127.0.0.1", int(port)), FTPHandler)
    print("ready", flush=True)
    server.serve_forever()


def sftp(port, folder):
    import asyncssh

    class Login(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return (username, password) == (USER, PASSWORD)

    async def serve():
        await asyncssh.listen(
            "127.0.0.1",
            int(port),
            server_factory=Login,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=folder),
        )
        print("ready", flush=True)
        await asyncio.Event().wait()

    asyncio.run(serve())


if __name__ == "__main__":
    {"ftp": ftp, "sftp": sftp}[sys.argv[1]](*sys.argv[2:])
