"""mmdet 3.3.0's ``SSDHead`` cannot predict: its base class reads a ``loss_cls`` that it lacks."""

import functools
from typing import Any

from mmdet.models.dense_heads import SSDHead


def install() -> None:
    """Give each new ``SSDHead`` the attribute."""
    initialize = SSDHead.__init__

    @functools.wraps(initialize)
    def initialize_with_loss(head: SSDHead, *args: Any, **kwargs: Any) -> None:
        initialize(head, *args, **kwargs)
        head.loss_cls = getattr(head, "loss_cls", None)

    SSDHead.__init__ = initialize_with_loss
