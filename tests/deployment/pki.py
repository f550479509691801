"""A certificate authority that writes what it issues to files."""

import itertools
from datetime import UTC, datetime, timedelta

import pytest


class Authority:
    def __init__(self, folder):
        self._authority = pytest.importorskip("trustme").CA()
        self._folder, self._serials = folder, itertools.count()
        self.path = folder / "ca.pem"
        self._authority.cert_pem.write_to_path(self.path)

    def issue(self, *names, expired=False):
        """The settings of an end with these names, which trusts this authority."""
        end = datetime.now(UTC) + timedelta(days=-1 if expired else 1)
        issued = self._authority.issue_cert(*names, not_after=end)
        cert, key = (self._folder / f"{next(self._serials)}.pem" for _ in range(2))
        issued.cert_chain_pems[0].write_to_path(cert)
        issued.private_key_pem.write_to_path(key)
        return {"tls_ca": str(self.path), "tls_cert": str(cert), "tls_key": str(key)}
