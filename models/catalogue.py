"""The trained models inside the package, and their cards. Importing this does not load torch."""

from pathlib import Path
from typing import Any

from icl_lens.files import read_versioned

SHIPPED = Path(__file__).parent / "shipped"
CARD, CARD_VERSION = "card.json", 1


def shipped() -> dict[str, Path]:
    return {card.parent.name: card.parent for card in sorted(SHIPPED.glob(f"*/{CARD}"))}


def cards() -> dict[str, dict[str, Any]]:
    """Each shipped model's measured quality and training cost."""
    return {name: read_versioned(path / CARD, CARD_VERSION) for name, path in shipped().items()}
