"""How the config's inputs and constants reach the parameters of `forward`."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Sequence
from typing import Any

from enginesmith.core.errors import ConfigError, listing, suggest
from enginesmith.frontend.sources import nesting, saved


class Call:
    def __init__(self, entry: Any, names: list[str], constants: dict[str, Any], model: Any) -> None:
        self.names, self.constants = names, constants
        self._nested = self._by_position = False
        function = getattr(entry, "forward", entry)
        if hasattr(function, "schema"):
            kinds = {argument.name: str(argument.type) for argument in function.schema.arguments}
            self._nested = self._nests([name for name, kind in kinds.items() if kind != "Tensor"])
            self._by_position = not self._nested and not set(names) <= kinds.keys()
        elif isinstance(model, saved.Program):
            self._match({name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in model.names}, False)
        else:
            parameters = dict(inspect.signature(function).parameters)
            of_torch = function.__module__.startswith("torch.")
            self._nested = self._nests(parameters) and not (of_torch and len(names) == 1)
            self._match(parameters, of_torch)

    def _nests(self, parameters: Collection[str]) -> bool:
        """A dotted name that does not start with a parameter's is only a name."""
        return any("." in name and nesting.head(name) in parameters for name in (*self.names, *self.constants))

    def _match(self, parameters: dict[str, inspect.Parameter], of_torch: bool) -> None:
        """Inputs go by position where they must, as for *args, and where they may, for torch's own layers."""
        names, constants = (
            list(map(nesting.head, one)) if self._nested else list(one) for one in (self.names, self.constants)
        )
        kinds = {parameter.kind.name for parameter in parameters.values()}
        unnamed = not set(names) <= parameters.keys() and ("VAR_POSITIONAL" in kinds or of_torch)
        self._by_position = "POSITIONAL_ONLY" in kinds or unnamed
        if self._nested:
            nesting.nested(dict.fromkeys([*self.names, *self.constants]).items())  # which refuses a muddle
        if self._by_position:
            return
        required = [name for name, p in parameters.items() if p.default is p.empty and "VAR" not in p.kind.name]
        absent = [name for name in required if name not in names and name not in constants]
        for key, given in (("inputs", names), ("model.call_args", constants)):
            for name in given:
                if name not in parameters and ("VAR_KEYWORD" not in kinds or absent):
                    hint = suggest(nesting.head(name), parameters)
                    raise ConfigError(f"{key}.{name}: forward() has no such parameter; {hint}")
        if absent:
            raise ConfigError(f"inputs: forward() also needs {listing(absent)}; add it there or to model.call_args")

    def __call__(self, entry: Any, tensors: Sequence[Any]) -> Any:
        given = dict(zip(self.names, tensors))
        named = nesting.nested((given | self.constants).items()) if self._nested else given | self.constants
        leading = dict.fromkeys(map(nesting.head, given) if self._nested else given) if self._by_position else ()
        return entry(*[named.pop(name) for name in leading], **named)
