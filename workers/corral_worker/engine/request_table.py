"""What the device keeps of each running request from step to step."""

import torch
from torch import Tensor


class RequestTable:
    """A row for each `Request.row`. A step uploads only what is new."""

    def __init__(self, rows: int, max_pages: int, device: torch.device) -> None:
        self.device = device
        #: Past a request's last page, a row has any pages.
        self.pages = torch.zeros(rows, max_pages, dtype=torch.int64, device=device)
        #: What each request last sampled. Its next step takes that from here, so the host need not wait to read it.
        self.last_tokens = torch.zeros(rows, dtype=torch.int64, device=device)

    def write_pages(self, places: Tensor, pages: Tensor) -> None:
        """`places` are in the flattened table."""
        self.pages.view(-1).index_copy_(0, places, pages)
