"""A GPU's description, and the order in which lowp prefers them."""

from __future__ import annotations

from dataclasses import dataclass

# Best first.
BACKENDS = ("cuda", "vulkan", "metal", "dx12", "gles")
_KINDS = ("discrete", "integrated", "unknown", "software")


@dataclass(frozen=True)
class Adapter:
    """One GPU, as one back end sees it."""

    name: str
    backend: str  # cuda, vulkan, metal, dx12 or gles
    kind: str  # discrete, integrated, unknown or software
    driver: str

    def __str__(self) -> str:
        kind = {"software": "software, runs on the CPU", "unknown": "GPU"}.get(self.kind, f"{self.kind} GPU")
        return f"{self.name} on {self.backend} ({'; '.join(filter(None, [kind, self.driver]))})"


def rank(adapter: Adapter) -> tuple[int, int]:
    return _KINDS.index(adapter.kind), BACKENDS.index(adapter.backend)
