"""Named checkpoints: a folder of images, some of which build on others."""

from typing import Any

from ..tables.refusals import Refusal
from . import Damaged, images, manifest
from .folder import Folder
from .images import Image, Tables
from .manifest import Base, Manifest


class CheckpointStore:
    def __init__(self, location: str, keep: int | None = None) -> None:
        self._root = Folder.at(location)
        self._keep = keep

    def find(self, name: str) -> Image | None:
        try:
            return Image.open(self._root / name)
        except FileNotFoundError:
            return None

    def chain(self, name: str) -> list[Image]:
        """A checkpoint, then its base, that one's base, and so on."""
        image = self.find(name)
        if image is None:
            raise _not_found(name)
        chain = [image]
        while (base := chain[-1].manifest.base) is not None:
            image = self.find(base.name)
            if image is None or image.manifest.id != base.id:
                fault = "is missing" if image is None else "is of another checkpoint by that name"
                raise Damaged(f"{base.name}/{manifest.NAME} {fault}, and {name!r} builds on it")
            chain.append(image)
        return chain

    def save(self, name: str, tables: Tables, base: str | None, **header: Any) -> Manifest:
        previous = None
        if base is not None:
            previous = self.chain(base)[0].manifest
            header["base"] = Base(name=base, id=previous.id)
        images.remove(self._root / name)  # what a save that was cut short may have left
        return images.write(self._root / name, tables, previous, with_open_round=False, **header)

    def delete(self, name: str) -> None:
        if not (self._root / name).names():
            raise _not_found(name)
        deltas = [entry["name"] for entry in self.listing() if entry.get("base") == name]
        if deltas:
            detail = f"other checkpoints build on {name!r}; first delete {', '.join(deltas)}"
            raise Refusal("checkpoint_in_use", detail)
        images.remove(self._root / name)

    def prune(self) -> None:
        """Delete all but the latest few and those that they build on. Damaged ones stay."""
        if self._keep is None:
            return
        needed = set()
        sound = [entry for entry in self.listing() if "error" not in entry]
        for age, entry in enumerate(reversed(sound)):
            if age < self._keep or entry["name"] in needed:
                needed.add(entry["base"])
            else:
                images.remove(self._root / entry["name"])

    def listing(self) -> list[dict[str, Any]]:
        """Oldest first."""
        entries = []
        for name in self._root.names():
            try:
                if image := self.find(name):
                    entries.append(summary(name, image.manifest))
            except Damaged as error:
                entries.append({"name": name, "error": str(error)})
        return sorted(entries, key=lambda entry: entry.get("created", ""))


def summary(name: str, saved: Manifest) -> dict[str, Any]:
    return {
        "name": name,
        "created": saved.created,
        "base": saved.base and saved.base.name,
        "meta": saved.meta,
        "tables": sorted(saved.tables),
        "bytes": sum(file.size for table in saved.tables.values() for file in table.files),
    }


def _not_found(name: str) -> Refusal:
    return Refusal(
        "checkpoint_not_found",
        f"there is no checkpoint {name!r} ({name}/{manifest.NAME} is missing); "
        "GET /v1/checkpoints lists them",
    )
