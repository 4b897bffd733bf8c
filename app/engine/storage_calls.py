"""Calling storage from the event loop, with its errors turned into refusals."""

import asyncio
import errno
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ..storage import Damaged
from ..tables.refusals import Refusal
from ..tables.views import Abandoned

T = TypeVar("T")
logger = logging.getLogger("paramserver")


@contextmanager
def storage_errors() -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Abandoned:
        detail = "the save was given up, for want of memory or because its store stopped answering"
        raise Refusal("storage_unavailable", f"{detail}; try again") from None
    except Damaged as error:
        raise Refusal("damaged_checkpoint", f"{error}. Use another checkpoint") from None
    except Exception as error:  # Each kind of bucket has errors of its own.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise Refusal("disk_full", f"{error.strerror}; make room, and try again") from None
        logger.warning("checkpoint storage failed: %r", error)
        detail = f"checkpoint storage failed ({type(error).__name__}); the server's log says more"
        raise Refusal("storage_unavailable", detail) from None


async def in_thread(work: Callable[..., T], *arguments: Any, **options: Any) -> T:
    with storage_errors():
        return await asyncio.to_thread(work, *arguments, **options)
