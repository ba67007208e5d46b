"""One projection of a layer's experts, as the NUMA nodes hold it and as a GPU copies it."""

from collections.abc import Iterable

import torch


class Slices(list[torch.Tensor]):
    """Each is [experts, bands, bytes]. A whole expert has each band's slices side by side.

    The first `header_bytes` of a band are the same in every slice, and the whole has them only once.
    """

    def __init__(self, parts: Iterable[torch.Tensor], header_bytes: int) -> None:
        super().__init__(parts)
        self.header_bytes = header_bytes
