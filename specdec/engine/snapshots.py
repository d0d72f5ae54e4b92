"""Which prefix each of the device's snapshots of recurrent state belongs to, and which of them gives way."""

from collections import OrderedDict


class SnapshotStore:
    """A segmented LRU: a snapshot that several prompts want is protected from the many that are made on the off chance.

    A snapshot is claimed while a step is planned, and gets its place when the plan is done. So that step can still
    restore the one that it replaces, and only later steps find the new one.
    """

    def __init__(self, size: int) -> None:
        self._blank = list(reversed(range(size)))
        self._most_protected = max(1, size // 2)
        self._probation: OrderedDict[bytes, int] = OrderedDict()  # hash -> place, least recently used first
        self._protected: OrderedDict[bytes, int] = OrderedDict()
        self.claims: dict[bytes, tuple[int, bool]] = {}  # hash -> slot, and whether to protect it

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._probation or digest in self._protected

    def use(self, digest: bytes, protect: bool) -> int:
        """The place of a snapshot that is about to be restored."""
        protected = digest in self._protected
        place = (self._protected if protected else self._probation).pop(digest)
        self._insert(digest, place, protect or protected)
        return place

    def claim(self, digest: bytes, slot: int, protect: bool) -> bool:
        """Ask for a snapshot of `slot` after this step. False if there is one already, or no place for it."""
        places = max(len(self._blank) + len(self._probation), int(protect))
        if digest in self or digest in self.claims or len(self.claims) >= places:
            return False
        self.claims[digest] = slot, protect
        return True

    def place_claims(self) -> list[tuple[int, int]]:
        """As in `StepPlan.snapshots`. A claim lapses if what it counted on replacing has been protected since."""
        claims, self.claims = self.claims, {}
        placed = [(digest, self._vacate(protect)) for digest, (_, protect) in claims.items()]
        copies = []
        for digest, place in placed:
            if place is not None:
                slot, protect = claims[digest]
                self._insert(digest, place, protect)
                copies.append((slot, place))
        return copies

    def withdraw(self, digest: bytes) -> None:
        for segment in (self._probation, self._protected):
            if digest in segment:
                self._blank.append(segment.pop(digest))

    def _vacate(self, protect: bool) -> int | None:
        if self._blank:
            return self._blank.pop()
        segment = self._probation or (self._protected if protect else None)
        return segment.popitem(last=False)[1] if segment else None

    def _insert(self, digest: bytes, place: int, protect: bool) -> None:
        (self._protected if protect else self._probation)[digest] = place
        if len(self._protected) > self._most_protected:
            self._probation.update([self._protected.popitem(last=False)])
