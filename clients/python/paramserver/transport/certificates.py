"""Why a server's certificate was refused, and what to do about it."""

import ssl

from ..protocol.errors import CertificateError

# By OpenSSL's X509_V_ERR_ numbers.
_REMEDIES = {
    (2, 18, 19, 20, 21): (
        "Give the CA that signed it as ca= or PARAMSERVER_CA, or to a server as --tls-ca, "
        "and put any intermediate certificates in --tls-cert"
    ),
    (9, 10): "Check this machine's clock, or renew the certificate or its CA's",
    (62, 64): (
        "Call a name that is in the certificate's subjectAltName, or issue one that has this name; "
        "a cluster's certificate needs the hosts of --peers too"
    ),
    (92,): (
        "Python 3.13 and later require keyUsage of a CA. Issue the CA's certificate again, from "
        'the same key, with `openssl req -x509 -addext "keyUsage=critical,keyCertSign,cRLSign"`'
    ),
    (*range(78, 92), 93, 94): (
        "Python 3.13 and later hold certificates to RFC 5280. Issue this one or its CA's again, "
        "so that `openssl verify -x509_strict -CAfile CA CERTIFICATE` accepts them"
    ),
}
_OTHERWISE = "`openssl verify -x509_strict -CAfile CA CERTIFICATE` shows which one is at fault"


def certificate_error(server: str, error: BaseException | None) -> CertificateError | None:
    """The error to give at once if a certificate is behind a transport's error."""
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        # httpx's own transports keep it as an argument only.
        wrapped = (each for each in error.args if isinstance(each, BaseException))
        error = error.__cause__ or next(wrapped, None)
    if error is None:
        return None
    remedies = (remedy for codes, remedy in _REMEDIES.items() if error.verify_code in codes)
    return CertificateError(
        f"{server} answers, but certificate verify failed: {error.verify_message.rstrip('.')}. "
        f"{next(remedies, _OTHERWISE)}."
    )
