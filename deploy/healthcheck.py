"""`python healthcheck.py PORT`, the image's health check, asks for /health, over HTTP or TLS."""

import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection


def health_status(connection: HTTPConnection) -> int:
    connection.request("GET", "/health")
    return connection.getresponse().status


def is_healthy(port: int) -> bool:
    try:
        return health_status(HTTPConnection("127.0.0.1", port)) == 200
    except (OSError, HTTPException):
        context = ssl.create_default_context()
        context.check_hostname = False  # the certificate is for the public name, not for loopback
        context.verify_mode = ssl.CERT_NONE
        return health_status(HTTPSConnection("127.0.0.1", port, context=context)) == 200


if __name__ == "__main__":
    sys.exit(0 if is_healthy(int(sys.argv[1])) else 1)
