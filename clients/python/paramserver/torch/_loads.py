"""Notes which parameters a state dict has filled, so that replacing them can be warned of."""

import functools
from typing import Any, cast

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

_versions = cast(Any, WeakIdKeyDictionary)()


@functools.cache
def watch() -> None:
    """torch has no global hook for loading, and a load leaves no mark that an init does not."""
    load_state_dict = nn.Module.load_state_dict

    @functools.wraps(load_state_dict)
    def load(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        keys = load_state_dict(self, *arguments, **options)
        missing = set(keys.missing_keys)
        for name, parameter in self.named_parameters():
            has_version = not (nn.parameter.is_lazy(parameter) or parameter.is_inference())
            if name not in missing and has_version:
                _versions[parameter] = parameter._version
        return keys

    nn.Module.load_state_dict = load  # type: ignore[method-assign]


def is_as_loaded(parameter: Tensor) -> bool:
    return parameter in _versions and bool(_versions[parameter] == parameter._version)
