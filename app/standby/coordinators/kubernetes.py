"""Records in an annotation of a Lease, called with the pod's service account.

The Lease must exist already, since a role cannot limit `create` to one name.
"""

import os
import re
import ssl
from pathlib import Path
from urllib.parse import urlsplit

from ...settings import Settings
from .base import Stored, Unreachable
from .calls import Caller, Reply, answered_by

_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_RECORD = "paramserver/record"
_NAME = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_FORM = "kubernetes://NAMESPACE/PREFIX"


class Kubernetes:
    def __init__(self, where: str, settings: Settings) -> None:
        namespace, lease = _names(where, settings)
        if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
            raise ValueError("kubernetes works only in a pod; KUBERNETES_SERVICE_HOST is not set")
        host = f"[{host}]" if ":" in host else host
        port = os.environ.get("KUBERNETES_SERVICE_PORT") or "443"
        account = Path(os.environ.get("PARAMSERVER_SERVICE_ACCOUNT_DIR") or _ACCOUNT)
        self._token_file = account / "token"
        try:
            self._token_file.read_bytes()
            namespace = namespace or (account / "namespace").read_text().strip()
            tls = ssl.create_default_context(cafile=account / "ca.crt")
        except OSError as error:
            raise ValueError(
                f"cannot read the service account in {account}: {error.strerror}; "
                "the pod needs automountServiceAccountToken"
            ) from None
        # Python 3.13 asks for extensions that many clusters' CAs lack, and no user can add.
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self._caller = Caller(tls)
        self._who = f"the Kubernetes Lease {namespace}/{lease}"
        self._url = (
            f"https://{host}:{port}/apis/coordination.k8s.io/v1"
            f"/namespaces/{namespace}/leases/{lease}"
        )
        self.how_to_forget = f"kubectl -n {namespace} annotate lease {lease} {_RECORD}-"

    async def read(self) -> Stored:
        async with answered_by(self._who):
            # A get that names no resourceVersion gives the latest.
            metadata = (await self._call("GET")).body["metadata"]
            return Stored(metadata.get("annotations", {}).get(_RECORD), metadata["resourceVersion"])

    async def swap(self, version: str, text: str) -> bool:
        if not version:  # Kubernetes would take it for any version.
            return False
        # A patch that changes nothing would keep its resourceVersion.
        annotations = {_RECORD: text, "paramserver/previous-version": version}
        patch = {"metadata": {"resourceVersion": version, "annotations": annotations}}
        async with answered_by(self._who):
            return (await self._call("PATCH", patch)).status == 200

    async def close(self) -> None:
        await self._caller.close()

    async def _call(self, method: str, patch: object = None) -> Reply:
        # The kubelet replaces the token before it expires. The file is in memory, so it is read
        # here, and not in a thread that may be busy with a snapshot.
        token = self._token_file.read_text().strip()
        headers = {"authorization": f"Bearer {token}"}
        if patch is not None:
            headers["content-type"] = "application/merge-patch+json"
        reply = await self._caller.call(method, self._url, headers, patch)
        if reply.status == 404:
            raise Unreachable("it does not exist; create it, as the Helm chart does")
        if reply.status != 200 and not (patch and reply.status == 409):
            raise reply.refusal()
        return reply


def _names(where: str, settings: Settings) -> tuple[str | None, str]:
    """The namespace, if it is given, and this rank's Lease."""
    rank = settings.given_rank
    if where == "kubernetes":
        # Both copies know this name, and no other pod of the namespace has it.
        pod = (urlsplit(settings.layout.copies[rank][0]).hostname or "").partition(".")[0]
        if pod.isdigit() or not re.fullmatch(_NAME, pod):
            raise ValueError(f"--peers has no pod's name to name the Lease by, so give {_FORM}")
        return None, pod
    if not (match := re.fullmatch(rf"kubernetes://({_NAME})?/({_NAME})/?", where)):
        raise ValueError(f"give kubernetes or {_FORM}, in lower-case letters, digits and hyphens")
    return match[1], f"{match[2]}-{rank}"
