"""Which tables hold a model's dense tensors.

NAME has the parameters that were trained from the start. Beside it, `NAME.thawed.*` have those
that joined later, and `NAME.buffers.*` have the buffers and the frozen parameters.

Loading a checkpoint leaves newer tables alone. So a table beside NAME counts only if `NAME.job`
lists it, and the load takes that list back.
"""

import functools
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xxhash
from torch import Tensor, nn

from .. import _copies
from .._client import Client
from .._session import Session
from .._tables.catalog import create, path_of
from .._tables.dense import DenseTable
from .._tables.tensor import TensorTable
from ..protocol.errors import InvalidInput, NotFound
from ..protocol.wire import Message
from ..transport.io import Blocking
from ._mirrors import Getter, Mirror, Untrained

_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+|_orig_mod\.")  # DDP's and torch.compile's


def load_dense(model: nn.Module, client: Client, name: str = "dense") -> None:
    """Fill a model's dense parameters and buffers from the server, as for serving.

    It only reads, once an `Optimizer` of this thread has sent its edits. It warns of any parameter
    that the server does not have.

    Args:
        model: A model that is built as the trained one was.
        client: A client of the server on which an `Optimizer` with `dense` trained it.
        name: The `name` of that `Optimizer`.

    Raises:
        NotFound: There is no such table.
        InvalidInput: The table is of another model.
    """
    session = client._session
    for copy in _copies.alive():
        copy.before_read(session.url, name, model.parameters())
    table = DenseTable(session, Blocking.drive(session.request("GET", path_of("tables", name))))
    shapes = table.config.get("shapes") or []
    left = parameters_of(model) | buffers_of(model)
    found = claim(table.config, left, Mirror)
    if not found or len(found) < len(shapes):
        missing = [entry for entry in shapes if entry["name"] not in found]
        raise InvalidInput(
            f"table {name!r} is of another model: this one lacks {missing[:3] or 'it'}. Build "
            "the model as it was trained, or give the `name` that its Optimizer had"
        )
    Mirror(table, found).load(table.pull())
    tables = describe(session, name)
    for description in beside(tables, name, "thawed"):
        if found := claim(description["config"], left, Mirror):
            Mirror(table := DenseTable(session, description), found).load(table.pull())
    for description in beside(tables, name, "buffers"):
        if found := claim(description["config"], left, Untrained):
            Untrained(DenseTable(session, description), found).load_latest()
    for copy in _copies.alive():
        copy.after_read(session.url, name, [*model.parameters(), *model.buffers()])
    if left:
        warnings.warn(
            f"the server does not have {', '.join(list(left)[:5])}, so they are as the model made "
            "them. Load them with load_state_dict(..., strict=False)",
            RuntimeWarning,
            stacklevel=2,
        )


def parameters_of(model: nn.Module) -> dict[str, Getter]:
    named = dict(model.named_parameters())
    for name, parameter in named.items():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise InvalidInput(f"{name} has no values yet; call the model once, or to_empty() it")
        if parameter.is_complex():
            raise InvalidInput(f"{name} is complex; keep it as real pairs, with view_as_complex")
    return {name: constant(parameter) for name, parameter in named.items() if parameter.numel()}


def buffers_of(model: nn.Module) -> dict[str, Getter]:
    """Those that a state dict would have, and that a table can hold."""
    found: dict[str, Getter] = {}
    for name, buffer in model.named_buffers():
        path, _, own = name.rpartition(".")
        module = model.get_submodule(path)
        is_plain = not (buffer.is_sparse or buffer.is_complex() or buffer.is_quantized)
        if is_plain and buffer.numel() and own not in module._non_persistent_buffers_set:
            found[name] = functools.partial(getattr, module, own)
    return found


def constant(tensor: Tensor) -> Getter:
    return lambda: tensor


def describe(session: Session[Any], name: str) -> dict[str, Message]:
    """The server's tables, less those beside this one that its record does not list."""
    descriptions = Blocking.drive(session.request("GET", "/v1/tables"))["tables"]
    tables = {description["config"]["name"]: description for description in descriptions}
    if (record := tables.get(f"{name}.job")) is not None:
        for description in beside(tables, name, "thawed") + beside(tables, name, "buffers"):
            try:
                TensorTable(session, record).recv(
                    description["config"]["name"].removeprefix(name)[1:]
                )
            except NotFound:
                del tables[description["config"]["name"]]
    return tables


def open_record(session: Session[Any], name: str) -> TensorTable[Any]:
    return TensorTable(session, Blocking.drive(create(session, f"{name}.job", "tensor", {})))


def add_to_record(table: DenseTable[Any], name: str) -> None:
    open_record(table._session, name).send(table.name.removeprefix(name)[1:], np.ones(1, np.int32))


def beside(tables: Mapping[str, Message], name: str, role: str) -> list[Message]:
    pattern = re.compile(rf"{re.escape(name)}\.{role}\.[0-9a-f]{{8}}")
    return [tables[each] for each in sorted(tables) if pattern.fullmatch(each)]


def name_beside(name: str, role: str, shapes: Iterable[Message], epoch: str) -> str:
    """Workers come to the same name for the same tensors, and to a new one after a rollback."""
    return f"{name}.{role}.{xxhash.xxh32_hexdigest(repr([*shapes, epoch]).encode())}"


def shapes_of(tensors: Mapping[str, Getter], kind: type[Mirror]) -> list[Message]:
    return [{"name": name, "shape": kind.shape_of(get())} for name, get in tensors.items()]


def claim(config: Any, tensors: dict[str, Getter], kind: type[Mirror]) -> dict[str, Getter]:
    """Take the tensors that this table has out of `tensors`, and name them as the table does."""
    bare = {_WRAPPERS.sub("", name): name for name in tensors}
    found = {}
    for entry in config.get("shapes") or ():
        name = entry["name"]
        own = name if name in tensors else bare.get(_WRAPPERS.sub("", name), "")
        if own in tensors and kind.shape_of(tensors[own]()) == entry["shape"]:
            found[name] = tensors.pop(own)
    return found
