"""The networks over a bag's tile codes. The module that is named after a head exports its class as `NETWORK`."""

from importlib import import_module

from evoslide.heads.networks.base import Network


def get_network_class(head_name: str) -> type[Network]:
    """Return the network class of the neural head `head_name`, a key of `HEADS`."""
    return import_module(f"{__name__}.{head_name}").NETWORK
