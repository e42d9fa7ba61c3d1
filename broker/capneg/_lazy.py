"""Export names whose modules load on first use, so that short commands start quickly."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence


def exports(
    package: str, homes: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`. `homes` has the names that each module gives."""
    home_of = {name: home for home, names in homes.items() for name in names}
    members = vars(sys.modules[package])

    def find(name: str) -> object:
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(home_of[name])
        is_submodule = home_of[name] == f"{package}.{name}"
        members[name] = module if is_submodule else getattr(module, name)
        return members[name]

    return find, lambda: sorted({*members, *home_of})
