"""Holds what `Cluster.call` and `Cluster.map` push and pull, apart from the user's variables."""

from typing import Any

import torch

from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.serialization.unpacking import Arrival


class HeldValues:
    """The values of a transfer that are no variables, such as a function or its result."""

    def __init__(self, variables: Variables, device: torch.device) -> None:
        self._variables, self._device = variables, device
        self.by_name: dict[str, Any] = {}
        self._arrival: Arrival | None = None  # the transfer that has brought them

    def put(self, values: dict[str, Any], arrival: Arrival | None = None) -> None:
        self.by_name, self._arrival = values, arrival

    def take(self) -> dict[str, Any]:
        """The values. Their functions now see the variables here that the notebook lacks."""
        values, arrival = self.by_name, self._arrival
        self.put({})
        if arrival:
            self._bind(arrival)
        return values

    def take_unopened(self) -> Arrival:
        """The transfer that has brought the values, which are dropped."""
        arrival, _ = self._arrival, self.take()
        assert arrival
        arrival.scopes = []
        return arrival

    def opened(self, arrival: Arrival) -> dict[str, Any]:
        """The values of a transfer that has come whole, as `take` would give them."""
        values = arrival.load(str(self._device))
        self._bind(arrival)
        return values

    def _bind(self, arrival: Arrival) -> None:
        own, names = self._variables.namespace, arrival.manifest.unbound
        for scope in arrival.scopes:
            scope.update({name: own[name] for name in names if name in own and name not in scope})
