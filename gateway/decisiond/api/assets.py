"""TypeSafe's `assets`: files that the text names by placeholders, sent inline or as parts of a multipart body."""

from collections.abc import Mapping

from decisiond.api.media import media_from_bytes, media_from_item
from decisiond.errors import InvalidRequest
from decisiond.limits import MAX_MEDIA_ITEMS, MAX_PLACEHOLDER_CHARACTERS
from decisiond_worker.protocol.types import Location, Media


def too_many_items(location: Location) -> InvalidRequest:
    message = f"A request may have {MAX_MEDIA_ITEMS} images and clips at most; send fewer"
    return InvalidRequest.at(location, message, "too_long")


def read_assets(assets: Mapping[str, object], parts: Mapping[str, bytes]) -> dict[str, Media]:
    """By placeholder."""
    if len(assets) > MAX_MEDIA_ITEMS:
        raise too_many_items(("assets",))
    unclaimed = dict(parts)
    media = {placeholder: _read_asset(placeholder, asset, unclaimed) for placeholder, asset in assets.items()}
    if unclaimed:
        message = f"No asset names the part {next(iter(unclaimed))!r}; list it in `assets`, or leave it out"
        raise InvalidRequest.at(("assets",), message, "media_invalid")
    return media


def _read_asset(placeholder: str, asset: object, unclaimed: dict[str, bytes]) -> Media:
    if not placeholder.strip() or len(placeholder) > MAX_PLACEHOLDER_CHARACTERS:
        message = f"A placeholder must not be blank, or longer than {MAX_PLACEHOLDER_CHARACTERS} characters"
        raise InvalidRequest.at(("assets",), message, "media_invalid")
    location = ("assets", placeholder)
    if not isinstance(asset, dict) or (part := asset.get("part")) is None:
        return media_from_item(asset, location)
    if asset.get("data_base64"):
        raise InvalidRequest.at(location, "The asset has both `part` and `data_base64`; give one", "media_invalid")
    if not isinstance(part, str) or part not in unclaimed:
        message = "The asset's part is missing, or is another asset's; send a multipart body with one part for each"
        raise InvalidRequest.at(location, message, "media_invalid")
    return media_from_bytes(unclaimed.pop(part), location)
