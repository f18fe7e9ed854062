"""Results that the graph concatenates along N are written side by side, as a joined gate's gradients are."""

from torch.fx import Node

from gemmery.torch._backend.nodes import arguments, aten, readers, same, value
from gemmery.torch._backend.regions import Region


def concatenation_of(region: Region) -> Node | None:
    """One that only the region's values go into, and that alone reads them from outside the region."""
    found = (user for node in region.members for user in node.users if user.target is aten.cat.default)
    return None if region.survey.strides_matter else next((each for each in found if _can_join(each, region)), None)


def _can_join(cat: Node, region: Region) -> bool:
    parts, whole = cat.args[0], value(cat)
    if len(set(parts)) != len(parts) or len(parts) < 2 or arguments(cat)["dim"] not in (-1, whole.dim() - 1):
        return False
    if not all(part in region.members and region.members[part].term.node is part for part in parts):
        return False
    n = value(region.products[0]).shape[-1]
    views = [view for part in parts for view in region.members[part].placement.views]
    return (
        isinstance(n, int)
        and all(view.target is aten.reshape.default and same(value(view).shape[-1], n) for view in views)
        and all(value(part).dtype is whole.dtype for part in parts)
        and all(reader is cat or reader in region.members for part in parts for reader in readers(part))
        and same(whole.stride(-1), 1)
    )
