"""Which servers the cluster has: those of the flags, until a resize has stored others."""

from paramserver.protocol.layout import SPARE, Layout

from ..engine.catalog import Catalog
from ..engine.transactions import Placement
from ..settings import Settings


class Membership:
    def __init__(self, settings: Settings, catalog: Catalog) -> None:
        self._settings, self._catalog = settings, catalog
        self._known: tuple[Placement | None, Layout] = (
            None,
            Layout([] if settings.spare else settings.peers),
        )

    @property
    def rank(self) -> int:
        return self._catalog.share.rank

    @property
    def layout(self) -> Layout:
        stored = self._catalog.transactions.placement
        if stored is not self._known[0] and stored is not None:
            self._known = stored, Layout(self._addresses(stored), dict(stored))
        return self._known[1]

    @property
    def coming(self) -> Placement | None:
        """What the open step of a resize will make of it."""
        transaction = self._catalog.transactions.open
        return transaction.placement if transaction else None

    @property
    def has_changed(self) -> bool:
        """Whether other servers may know it by another layout, through no mistake."""
        return self.layout.version > 0 or self.coming is not None or self.rank == SPARE

    def layout_with(self, rank: int) -> Layout:
        """One in which that rank has an address. Servers that are joining are in the next."""
        coming = self.coming
        if coming is not None and (self.rank == SPARE or rank >= self.layout.servers):
            return Layout(coming.peers, dict(coming))
        return self.layout

    def _addresses(self, stored: Placement) -> list[str]:
        """Flags give the ranks new addresses, unless they are from before or after this layout."""
        given, rank = self._settings.peers, self._settings.rank
        fits = len(given) == len(stored.peers) and rank == stored.rank
        is_other = ",".join(given) in stored.earlier or given == stored.target
        return given if fits and not is_other else stored.peers
