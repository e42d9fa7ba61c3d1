"""`capneg matrix`: the outcome of every request with every provider."""

import logging
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final, NamedTuple, TypeVar

from capneg_ops.commands._offline import OfflineBroker
from capneg_ops.output import Exit, describe_findings, print_json, table
from capneg_schemas.decision import Decision
from capneg_schemas.errors import InvalidInput

_SUFFIXES: Final = (".json", ".jsonl", ".toml", ".yaml", ".yml")

T = TypeVar("T")


class _Pair(NamedTuple):
    request: str
    provider: str
    decision: Decision


def run(arguments: Namespace) -> Exit:
    broker = OfflineBroker(arguments)
    policy = arguments.policy and Path(arguments.policy).resolve()
    faults: list[InvalidInput] = []
    requests = _read_all(arguments.requests, policy, broker.request, faults)
    offers = _read_all(arguments.providers, policy, broker.provider, faults)
    if faults:
        raise faults[0] if len(faults) == 1 else InvalidInput("\ncapneg: ".join(map(str, faults)))
    pairs = [
        _Pair(request_name, offer_name, broker.decide(request, offer))
        for request_name, request in requests.items()
        for offer_name, offer in offers.items()
    ]
    if arguments.json:
        print_json([{"request": r, "provider": p, **d.to_dict()} for r, p, d in pairs])
    else:
        print(*_describe(pairs, list(offers)), sep="\n")
    return Exit.SUCCESS if all(pair.decision.agreed for pair in pairs) else Exit.REFUSED


def _read_all(
    where: str, policy: Path | None, read: Callable[[Path], T], faults: list[InvalidInput]
) -> dict[str, T]:
    """Every fault is kept, so that one run names all the files that need mending."""
    documents = {}
    for name, path in _files(where, policy).items():
        try:
            documents[name] = read(path)
        except InvalidInput as fault:
            faults.append(fault)
    return documents


def _files(where: str, policy: Path | None) -> dict[str, Path]:
    if not os.path.isdir(where):  # noqa: PTH112 - a Path would take "" for this folder
        return {Path(where).name: Path(where)}
    found = {}
    for path in _beneath(Path(where)):
        if path.suffix.lower() not in _SUFFIXES and "token" not in path.name.lower():
            logging.getLogger("capneg").warning("%s: skipped, as its suffix is not known", path)
        elif path.resolve() != policy:
            found[str(path.relative_to(where))] = path
    if not found:
        # An empty matrix has no refusal, and would pass in CI.
        raise InvalidInput(f"has no file that ends in {', '.join(_SUFFIXES)}", source=where)
    return found


def _beneath(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        return
    for path in sorted(folder.iterdir()):
        if path.name == ".well-known" or not path.name.startswith("."):
            yield from _beneath(path, (*above, real)) if path.is_dir() else [path]


def _describe(pairs: list[_Pair], providers: list[str]) -> Iterator[str]:
    rows: dict[str, list[str]] = {}
    for pair in pairs:
        rows.setdefault(pair.request, [pair.request]).append(pair.decision.outcome)
    yield from table([["", *providers], *rows.values()])
    refused = [pair for pair in pairs if not pair.decision.agreed]
    for request, provider, decision in refused:
        yield f"\n{request} with {provider}:"
        yield from describe_findings([f for f in decision.findings if f.severity == "error"])
    yield f"\n{len(refused)} of {len(pairs)} pairs refused"
