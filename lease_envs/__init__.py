"""Offline RL from few preferences: a learned reward, a model env and a relabelled dataset.

Importing this package registers the `LEASE-...` env ids. It writes nothing and does not import
torch: __init__.pyi lists the public names, and each is loaded when it is first used.
"""

import lazy_loader

from lease_envs.builds.names import register_all

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
register_all()
