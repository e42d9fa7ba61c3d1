"""A bound manifest as the authority. It cannot be revoked."""

from collections.abc import Mapping

from capneg._hook.authority import Authority
from capneg._readers import parse_json_file, read_text
from capneg.manifest import Negotiation, paths_of
from capneg_schemas.decision import AgreedScope
from capneg_schemas.errors import Denied, Error, InvalidInput


class Bindings:
    suffix = ".json"

    def __init__(self, secret_key: str) -> None:
        self._secret_key = secret_key

    def verify(self, where: str, subagent: str | None) -> Authority:
        data = parse_json_file(*read_text(where))
        if isinstance(data, dict) and "tools" in data and "state" not in data:
            raise InvalidInput("is a manifest: bind it with `capneg negotiate`", source=where)
        try:
            negotiation = Negotiation.from_dict(data)
        except Error as error:
            raise InvalidInput(str(error), source=where, code=error.code) from None
        # Only a binding has a MAC, so this refuses every other state as well.
        status = negotiation.status(secret_key=self._secret_key, require_mac=True)
        if status["verdict"] != "valid" or negotiation.manifest is None:
            raise Denied(f"the binding does not hold: {status['problem']}", code=status["verdict"])
        if subagent not in (None, negotiation.subagent_id):
            problem = f"the binding is for {negotiation.subagent_id!r}, not for {subagent!r}"
            raise Denied(problem, code="wrong_holder")
        manifest, agreed = negotiation.manifest, negotiation.agreed_scope
        scope = AgreedScope(paths_of(agreed, "read"), paths_of(agreed, "write"))
        return Authority(manifest.tools, manifest.skills, scope)

    def settle(self, tool: str, arguments: object, owed: Mapping[str, object]) -> bool:
        """A binding has no budgets, and asks for no confirmation."""
        return False

    def finish(self, used: list[tuple[str, str]], denial: str | None) -> None:
        pass
