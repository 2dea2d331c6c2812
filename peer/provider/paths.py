"""Where a provider keeps its files."""

from pathlib import Path

from meshpeer.ledger.receipts import LeaseTerms


class ProviderPaths:
    def __init__(self, folder: Path) -> None:
        self.leases = folder / "leases"
        self.inputs = folder / "inputs"
        self.environments = folder / "environments"
        self.kept = folder / "kept"

    def lease(self, terms: LeaseTerms) -> Path:
        return self.leases / terms.lease

    def cache(self, terms: LeaseTerms) -> Path:
        """The buyer's own cache of files. A shared one would tell a buyer what others have sent."""
        return self.inputs / terms.buyer
